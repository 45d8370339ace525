"""The file index of a dataset, its path conventions, and matching labels to images."""
