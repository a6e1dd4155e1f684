# The StyleGAN2 paper's configuration F, made for 1024 x 1024.
batch: 32
micro_batch: 4
mbstd_group: 4
mapping_layers: 8
channel_base: 32768
lr: 0.002
gamma: 10
ema_kimg: 10
