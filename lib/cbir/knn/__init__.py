"""Exact k-nearest-neighbour search on arrays: metrics, routing, scan and top k."""
