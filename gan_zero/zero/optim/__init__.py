"""Running the user's own optimizer on a rank that owns only a slice of each parameter.

Start at `presenter`, which says what each kind of optimizer is shown. `trial`, `operators` and `rehearsal`
tell the kinds apart.
"""
