"""Descriptors from pretrained vision models."""
