"""Meta-training: the pure step, the loop around it, devices and checkpoints."""
