"""`GANZeroModule`, and running its schedule."""
