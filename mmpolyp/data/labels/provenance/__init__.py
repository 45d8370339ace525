"""The split, video, frame and patient of each sample, from file names and split lists."""
