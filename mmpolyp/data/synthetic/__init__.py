"""Synthetic clips with known lesions, for the demo and the tests."""
