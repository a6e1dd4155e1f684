"""Thin adapters from training frameworks to `GANZero`. Each alone imports its framework.

Start at `lightning.strategy.strategy`, which shows the calls that an adapter makes. accelerate and Fabric hand over
their networks and optimizers a few at a time, so they share `builder` and `named_entries`.
"""
