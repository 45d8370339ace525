"""Duplicate image detection with perceptual hashes (fingerprints)."""
