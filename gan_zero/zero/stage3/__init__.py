"""Stage 3: each rank holds a partition of every weight, and gathers the weight while it is needed.

To *unshard* a parameter is to put its whole values into it, and to *reshard* it is to take them out again. `shard`
lists the states that a parameter can be in.

Start at `hooks`, which run around a module's forward. They call the `coordinator`, which decides what to gather,
prefetch and release. `saved_tensors` has backward gather again, all but the weights in `unsaved`. `parameter` serves
every use of a weight outside its module, and `references` finds out when such a use is over. `compiled` gathers around
compiled code. `placement` and `frozen` say what stays whole or is offloaded.
"""
