# The default without --data: 8 x 8 digits become 4 x 4 tokens. It downloads nothing. images.yaml explains the keys.
tokenizer: {size: 8, channels: 1, widths: [16, 32], codes: 64, code_dim: 4}
discriminator: [32, 32]
perceptual: null

learning_rate: 0.002
betas: [0.5, 0.9]
ema_half_life: 20
batch_size: 16
steps: 600
save_every: 200
held_out: 200

schedule:
  phases:
    - name: tokenizer
      accumulate: 2
      terms: {pixel: 1, codebook: 1, commitment: 0.25, adversarial: {100: 0, 200: 0.1}}
    - {name: discriminator, accumulate: 2, start: 50}
