# The ADA paper's runs at 256 x 256.
batch: 64
micro_batch: 8
mbstd_group: 8
channel_base: 16384
lr: 0.0025
gamma: 1
ema_kimg: 20
