"""`cbir audit`: score every image as mislabelled, an outlier or blurred."""
