"""Running an exported model on images, video and cameras."""
