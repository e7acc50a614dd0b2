"""Work directories, and what is done with them: fit, load, evaluate and compare."""
