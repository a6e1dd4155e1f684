"""The Lightning adapter. Start at `strategy.strategy` for `GANZeroStrategy`, and at `module.module` for the module.

`resume` makes Lightning's loops and callbacks resume exactly, `ema` is the `EMA` callback, and `fabric` is
`FabricStrategy`. A private name of Lightning is spelled in `private` and nowhere else. Whatever a `Trainer`'s run
changes on a user's object, it undoes when it ends.

The packages `pytorch_lightning` and `lightning.pytorch` have the same classes but don't mix. So the behaviour is
written once, in mixins, and the two files of those names each join it to one package's base classes.
"""
