"""The compiled inner loops of a scan."""
