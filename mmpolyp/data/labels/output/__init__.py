"""What an import produces from a label set: COCO JSON, a summary and a contact sheet."""
