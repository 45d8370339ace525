"""Train, validation and test splits in which no patient, video or duplicate leaks."""
