"""Inspecting trained detectors: ``mmpolyp gradcam``."""
