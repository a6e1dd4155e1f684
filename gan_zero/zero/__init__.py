"""Sharded weights, gradients and optimizer state, for several ordinary optimizers on one DeepSpeed engine.

Start at `state.ShardedState`, which `assembly` builds and the rest of the package is handed. `player` is one
optimizer's step. A gradient travels through `gradients` to that step, and the update through `weights` or `stage3`.
`optim` runs the user's optimizer on this rank's part, and `tensor` is what users see of anything sharded.
"""
