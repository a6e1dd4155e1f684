# About a billion parameters at 256 x 256, where sharding matters. No paper tuned these settings.
batch: 64
micro_batch: 8
latent_dim: 1024
channel_base: 131072
channel_max: 2304
lr: 0.002
gamma: 1
ema_kimg: 20
ema_ramp_up: 0.05
