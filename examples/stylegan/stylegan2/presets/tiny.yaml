# Minutes on a laptop's CPU, for images of up to 32 x 32. The default for `--data digits`.
kimg: 64
snap: 4
batch: 32
latent_dim: 16  # in so short a run, a small latent gives far cleaner images
mapping_layers: 2
channel_base: 256
channel_max: 64
lr: 0.012
gamma: 1
style_mixing: 0.5
ema_kimg: 2
ema_ramp_up: 0.05
aug: noaug
