"""Converting segmentation masks to boxes and polygons."""
