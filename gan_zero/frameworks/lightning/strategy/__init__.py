"""`GANZeroStrategy`, which shards any `LightningModule`.

Start at `strategy`, whose `setup` builds the `GANZero`. `checkpoints` and `reporting` are mixins over `base` for its
other jobs, and `precision` hands the plugin's loss scale and clipping to the players.
"""
