"""Reading a directory, an archive or a file of labels into one ``LabelSet``."""
