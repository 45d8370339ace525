"""Data structures that all packages share: boxes, COCO records and diagnostics."""
