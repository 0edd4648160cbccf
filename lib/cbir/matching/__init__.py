"""Decide from their pixels which files are copies, and which of them to keep."""
