"""Post-processing of predicted boxes: box voting and tracking."""
