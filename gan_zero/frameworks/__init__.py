"""Thin adapters from training frameworks to `GANZero`. Each alone imports its framework.

Start at `lightning.strategy.strategy`, which shows the calls that an adapter makes.
"""
