"""`cbir duplicates`: group the copies of each image."""
