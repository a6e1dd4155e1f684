"""Between what a rank holds and what a checkpoint holds."""
