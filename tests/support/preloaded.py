"""What the ranks' fork server imports, so that no rank has to."""

import gc
import importlib
import os

MODULES = ["gan_zero", "torch", "torch._dynamo", "pytorch_lightning", "ranks_harness"]
if os.environ.get("CUDA_VISIBLE_DEVICES") == "":  # Importing DeepSpeed opens any GPU, and then no process can fork.
    MODULES += ["gan_zero.frameworks.lightning.pytorch_lightning", "torchdata.stateful_dataloader"]

for name in MODULES:
    importlib.import_module(name)
gc.freeze()  # DeepSpeed collects garbage whenever it starts, which is slow over all of this.
