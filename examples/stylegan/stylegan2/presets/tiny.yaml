# Minutes on a laptop's CPU, for images of up to 32 x 32. The default for `--data digits`.
kimg: 40
snap: 2
batch: 32
latent_dim: 64
mapping_layers: 2
channel_base: 512
channel_max: 64
lr: 0.006
gamma: 0.1
ema_kimg: 2
ema_ramp_up: 0.05
aug: noaug
