"""Listing and loading the images and recordings of a source.

``media_files`` decides what a source consists of. The other modules, ``mmpolyp frames`` and
``mmpolyp suggest`` consume its result.
"""
