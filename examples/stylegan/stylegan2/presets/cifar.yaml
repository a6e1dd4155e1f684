# The ADA paper's tuned CIFAR-10 run.
kimg: 100000
batch: 64
micro_batch: 32
mbstd_group: 32
mapping_layers: 2
residual: false
lr: 0.0025
gamma: 0.01
path_length_weight: 0
style_mixing: 0
ema_kimg: 500
ema_ramp_up: 0.05
