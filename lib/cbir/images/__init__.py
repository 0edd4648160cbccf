"""Identify image files, and decode them to upright sRGB pixels."""
