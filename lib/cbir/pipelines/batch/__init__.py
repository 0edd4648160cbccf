"""`cbir batch`: search an index for many queries."""
