"""The accelerate adapter. Start at `accelerator`, whose class alone uses the private names of accelerate's."""
