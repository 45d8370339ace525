"""One reader for each annotation format. ``reading.format_dispatch`` selects their files."""
