"""Everything between the ranks. No other package asks torch for the default process group.

Start at `group.Group`, which the rest of the package is handed. `collectives` moves tensors within a group.
`agreement` is the message between hosts that makes sure that those match; it travels along a `tree`. A pass that
follows its `trace` needs none for its `repeated` gathers and reductions. `liveness` notices a lost rank, by its
`heartbeats` and under NCCL by its `lifelines`. `deadlocks` ends a wait for a rank that is there but will never come,
and `waits` warns of one that is slow. The ranks first meet in a `rendezvous`.
"""
