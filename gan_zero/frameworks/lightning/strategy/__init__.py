"""`GANZeroStrategy`: the adapter itself, and a mixin for each of its other jobs."""
