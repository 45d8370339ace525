"""The stored format of a pool of unlabelled frames."""
