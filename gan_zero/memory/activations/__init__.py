"""The peak of each phase, activations included, without running it on real tensors. Start at `dry_run`.

`dry_run` runs a module's losses on fake tensors, with the `kernels` of a GPU and a `batch` of any size. The `recorder`
notes what they allocate, as a `timeline` for each phase. `replay` adds to that what a setting holds at each moment.
`blocks` finds what `recompute` should name, and `mixing` the operators that `micro_batches` would change.
"""
