"""Thin adapters from training frameworks to `GANZero`. Each alone imports its framework."""
