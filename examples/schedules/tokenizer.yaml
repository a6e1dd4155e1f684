# An image tokenizer, as VQGAN: four batches for each update, and a discriminator that joins late
# and whose verdict ramps in. It goes with a shared_forward that returns the reconstructions.
phases:
  - name: generator       # generator_loss returns a dict with these terms
    accumulate: 4
    terms:
      content: 1
      perceptual: 1
      codebook: 0.25
      adversarial: {20_000: 0, 30_000: 0.1}
  - name: discriminator
    accumulate: 4
    start: 20_000
