"""Between the ranks: joining, agreeing, moving tensors, and noticing a rank that is lost."""
