"""Converting between what a rank holds and what a checkpoint holds.

Start at `save` and `load`. `GANZero`, Lightning, Fabric and accelerate all go through these two, and a new field goes
into both. `loader_position` records the place in the data.

The user's own `state_dict`, `load_state_dict` and hooks really run, on tensors that cost nothing until they are used.
In a save those are `detached` weights: `on_demand` gathers what the code reads, and `model_entries` works out what it
left. In a load they are `stored` ones, and `loading` puts off copying them until each rank knows its own elements.
`optimizer_entries` and `optimizer_loading` do the same for an optimizer.
"""
