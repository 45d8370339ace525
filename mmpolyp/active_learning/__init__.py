"""Active learning: selecting the frames to label next, as ``mmpolyp suggest``."""
