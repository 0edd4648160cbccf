"""Search one snapshot: queries, filters, routing, scanning and evaluation."""
