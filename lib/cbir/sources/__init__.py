"""Sources of images and vectors: directory listings, and CSV and Parquet tables."""
