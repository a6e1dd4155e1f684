# The ADA paper's runs at 512 x 512.
batch: 64
micro_batch: 8
mbstd_group: 8
lr: 0.0025
gamma: 0.5
ema_kimg: 20
