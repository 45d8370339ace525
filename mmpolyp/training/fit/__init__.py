"""Training a model and writing its report from labels and recordings: ``mmpolyp fit``."""
