"""Measurements of speed. They are run from a checkout, and are not part of the wheel."""
