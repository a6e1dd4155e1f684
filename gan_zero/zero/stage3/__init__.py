"""Stage 3: each rank holds a partition of every weight, and gathers the weight while it is needed.

To *unshard* a parameter is to put its whole values into it, and to *reshard* it is to take them out again. `shard`
lists the states that a parameter can be in.

Start at `hooks`, which run around a module's forward. They call the `coordinator`, which gathers and releases what
`prefetch` chooses. `saved_tensors` has backward gather again, all but the weights in `unsaved`. `parameter` serves
every use of a weight outside its module, `read_ahead` a loop of such uses, and `references` finds out when they are
over. `compiled` gathers around compiled code. `placement` says what stays whole or is offloaded.
"""
