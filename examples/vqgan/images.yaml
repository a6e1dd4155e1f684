# The default for a folder of pictures: 64 x 64 pixels in colour become 8 x 8 tokens.
tokenizer:
  size: 64                       # Each picture's middle square is scaled to this.
  channels: 3                    # 1 for grey
  widths: [32, 64, 64, 128]      # Multiples of 8. Each but the first halves the height and the width.
  codes: 1024
  code_dim: 4
discriminator: [32, 64, 128]     # Its widths. Each doubles the side of a patch.
perceptual: timm/resnet18.a1_in1k  # A timm model on Hugging Face or in a folder, or null

learning_rate: 0.0005
betas: [0.5, 0.9]
ema_half_life: 500               # All times are in iterations, each of one batch.
batch_size: 8                    # On each rank
steps: 40_000
save_every: 1000
held_out: 256                    # At most, and no more than a tenth of the folder

schedule:
  phases:
    - name: tokenizer
      accumulate: 2
      terms:
        pixel: 1
        perceptual: 1
        codebook: 1
        commitment: 0.25
        adversarial: {11_000: 0, 15_000: 0.3}  # Multiplies the adaptive weight.
    - name: discriminator
      accumulate: 2
      start: 10_000              # Before the ramp, since the adaptive weight would amplify a random verdict.
  players:
    tokenizer: {clip_norm: 1}
