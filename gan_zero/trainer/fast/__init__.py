"""The schedule's `compile` and `cuda_graph`."""
