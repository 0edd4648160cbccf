"""`cbir serve`: a read-only HTTP API for an index, and a page to explore it."""
