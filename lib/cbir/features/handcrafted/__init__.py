"""Hand-crafted descriptors, one per module."""
