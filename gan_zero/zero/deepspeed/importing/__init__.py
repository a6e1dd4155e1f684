"""`gan-zero import`: from a checkpoint of stock DeepSpeed to ours. Start at `convert`."""
