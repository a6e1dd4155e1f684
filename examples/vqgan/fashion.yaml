# For Fashion-MNIST on one CPU core: 28 x 28 grey pixels become 7 x 7 tokens. images.yaml explains the keys.
tokenizer: {size: 28, channels: 1, widths: [16, 32, 48], codes: 256, code_dim: 4}
discriminator: [32, 64]
perceptual: timm/resnet18.a1_in1k

learning_rate: 0.001
betas: [0.5, 0.9]
ema_half_life: 100
batch_size: 8
steps: 4000
save_every: 500
held_out: 1000

schedule:
  phases:
    - name: tokenizer
      accumulate: 2
      terms:
        pixel: 1
        perceptual: 0.5
        codebook: 1
        commitment: 0.25
        adversarial: {2200: 0, 2600: 0.5}
    - {name: discriminator, accumulate: 2, start: 2000}
  players:
    tokenizer: {clip_norm: 1}
