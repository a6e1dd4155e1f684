"""Gradients from backward to the step: their averaging over ranks, and what `p.grad` shows meanwhile."""
