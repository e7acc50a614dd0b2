"""Random keys and small solvers that suit several CPU devices."""
