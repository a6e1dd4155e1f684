# A first try for any data. Each `auto` follows from the resolution and the number of devices.
batch: auto
channel_base: auto
lr: auto
gamma: auto
ema_kimg: auto
ema_ramp_up: 0.05
mapping_layers: 2
