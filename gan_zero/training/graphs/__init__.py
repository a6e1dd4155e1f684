"""The schedule's `cuda_graph`. Start at `phase`, which decides when to capture and when to replay."""
