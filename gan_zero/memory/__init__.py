"""Seeing where memory goes: measured in a run (`report`), or worked out before one (`estimate`)."""
