"""Setting the score threshold from negative recordings: ``mmpolyp calibrate``."""
