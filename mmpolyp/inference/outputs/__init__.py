"""Events, result files, rendered video and the live view."""
