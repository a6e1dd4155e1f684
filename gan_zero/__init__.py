"""DeepSpeed ZeRO for models with several optimizers, with the result of plain PyTorch."""
