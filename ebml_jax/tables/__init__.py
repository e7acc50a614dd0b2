"""The product for users' tables. A table goes one way: it is read, fitted, calibrated and answered."""
