"""Frames from files, cameras and Python objects."""
