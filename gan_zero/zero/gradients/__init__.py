"""Gradients from backward to the step: their averaging over the ranks, and what `p.grad` shows meanwhile.

Start at `all_reduce` (stage 0), which `reduce_scatter` (stages 1 to 3) refines. Both let `overlapped` decide what is
sent during backward, of what `prediction` finds due. Above stage 0, `storage` has what is in `p.grad`, and `reading`
answers reads of it.
"""
