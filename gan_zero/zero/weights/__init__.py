"""Weights that every rank holds whole, and how an update reaches them.

Start at `replicated` (stage 0), which `flat_buffers` (stages 1 and 2) and the package `stage3` refine.
"""
