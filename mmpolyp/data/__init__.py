"""Reading images, video, frame pools and labels. Imports neither torch nor OpenMMLab."""
