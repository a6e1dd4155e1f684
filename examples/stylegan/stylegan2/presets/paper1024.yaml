# The ADA paper's runs at 1024 x 1024.
batch: 32
micro_batch: 4
mbstd_group: 4
lr: 0.002
gamma: 2
ema_kimg: 10
