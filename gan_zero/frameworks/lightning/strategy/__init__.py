"""`GANZeroStrategy`, which shards any `LightningModule`.

Start at `strategy`, whose `setup` builds the `GANZero`. `checkpoints`, `resuming` and `reporting` are mixins over
`base` for its other jobs.
"""
