"""Drawing boxes on images, and rendering HTML pages."""
