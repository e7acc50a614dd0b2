"""From one task to one calibrated answer, as pure functions."""
