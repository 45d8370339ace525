"""A resumable detection run over a set of sources: ``mmpolyp detect``."""
