"""Thin adapters from training frameworks to `GANZero`. Each alone imports its framework.

Start at `lightning.strategy.strategy`, which shows the calls that an adapter makes. accelerate and Fabric hand over
their networks and optimizers a few at a time, so they share `merged_engine` and `named_entries`.
"""
