"""The Lightning adapter. Start at `strategy.strategy` for `GANZeroStrategy`, and at `module.module` for the module.

The packages `pytorch_lightning` and `lightning.pytorch` have the same classes but don't mix. So the behaviour is
written once, in mixins, and the two files of those names each join it to one package's base classes.
"""
