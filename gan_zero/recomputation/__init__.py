"""`gan_zero.recompute`: activation checkpointing that also holds under a gradient penalty.

A block's Python runs once. Its operators are recorded, and backward replays those that it needs. So hooks, flags and
other Python state need no care, and the replay writes to nothing outside itself.

- `modules.py` wraps the forwards. Start there.
- `tape.py` records a forward, and then replaces the graph of each tensor that outlives it.
- `program.py` picks the recorded steps that lead to one such tensor, and replays them.
- `derivatives.py` has the autograd node that runs a program. Its backward is another such node.
- `operators.py` knows what an operator writes and draws, and what replaces fused attention.
"""
