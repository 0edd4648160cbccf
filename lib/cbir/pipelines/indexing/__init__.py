"""`cbir index`: create an index, or update it."""
