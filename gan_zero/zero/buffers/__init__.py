"""DDP's rule for buffers, as if each network had a `DistributedDataParallel` around it.

`networks` says which modules those are, `start` makes the first broadcast, and `broadcast` those before forwards.
"""
