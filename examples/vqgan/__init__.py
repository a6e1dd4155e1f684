"""The parts of a small VQGAN-style image tokenizer. `autoencoder.py` trains it, and `tokens.py` uses it."""
