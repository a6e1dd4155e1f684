"""Between what a rank holds and what a checkpoint holds.

Start at `snapshot`, which says what is saved, and `restore`, which reads it back. A new field goes into both.
`loader_position` is the place in the data, for `GANZero.save` and for the frameworks alike.

The user's own `state_dict`, `load_state_dict` and hooks really run, on `lazy` tensors that cost nothing until they are
used. In a save, `on_demand` gathers what that code reads, and `model_entries` works out what it left. In a load, the
tensors are `stored` ones, and `loading` puts off copying them until each rank knows which elements are its own.
`optimizer_entries` and `optimizer_loading` do the same for an optimizer.
"""
