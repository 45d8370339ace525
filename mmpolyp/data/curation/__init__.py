"""Frame extraction from recordings into a pool: ``mmpolyp frames``."""
