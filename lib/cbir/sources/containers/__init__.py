"""Read the images inside tar, zip and Parquet files, without extracting them."""
