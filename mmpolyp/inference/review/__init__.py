"""The page on which a clinician reviews detected events."""
