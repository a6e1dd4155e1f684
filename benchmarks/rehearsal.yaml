# The narrowest StyleGAN, for rehearsing `benchmarks/stylegan.py` on emulated GPUs.
latent_dim: 8
mapping_layers: 1
channel_base: 64
channel_max: 8
