"""The endoscope's field of view: detection, cropping, frame quality and text redaction."""
