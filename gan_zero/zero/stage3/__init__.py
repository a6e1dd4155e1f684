"""Stage 3: each rank holds a partition of every weight, and gathers the weight while it is needed.

Start at `hooks`, which run around a module's forward. They ask the `coordinator`, which decides what to gather,
prefetch and release. `parameter` serves every use of a weight outside its module.
"""
