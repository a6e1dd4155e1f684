"""Stage 3: each rank holds a partition of every weight, and gathers the weight while it is needed.

Start at `hooks`, which run around a module's forward. They ask the `coordinator`, which decides what to gather,
prefetch and release. `saved_tensors` has backward gather again, `parameter` serves every use of a weight outside its
module, and `compiled` gathers around compiled code. `placement` and `frozen` say what stays whole or is offloaded.
"""
