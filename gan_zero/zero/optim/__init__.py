"""Running the user's own optimizer on a rank that owns only a slice of each parameter.

Start at `runner`, which says what each kind of optimizer finds in place of its parameters. `traits` tells the kinds
apart, and `base` says how `optimizer.state` is sharded.
"""
