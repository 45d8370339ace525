"""Running a grid of methods, seeds and folds: ``mmpolyp compare``."""
