"""Several ordinary optimizers on one DeepSpeed engine. Only `adapters` imports DeepSpeed."""
