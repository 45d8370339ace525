"""General helpers: errors, atomic files, hashing, progress, threads and image resizing."""
