"""The Lightning adapter.

`pytorch_lightning` and `lightning.pytorch` have the same classes but don't mix. So the behaviour is written once, in
mixins, and `standalone` and `unified` each join it to one namespace's base classes.
"""
