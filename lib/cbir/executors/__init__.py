"""Executors distribute functions over partitioned Arrow tables. They hold no image logic."""
