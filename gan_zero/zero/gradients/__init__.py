"""Gradients from backward to the step: their averaging over the ranks, and what `p.grad` shows meanwhile.

Start at `all_reduce` (stage 0). `reduce_scatter` (stage 1) refines it, and `overlapped` (stages 2 and 3) refines that.
Above stage 0, `storage` has what is in `p.grad`, and `reading` answers reads of it.
"""
