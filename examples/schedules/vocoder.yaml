# A neural codec or vocoder. shared_forward runs the discriminator once on real and on generated
# audio, and that serves its own loss, the generator's and feature matching.
simultaneous: true
phases:
  - name: generator
    terms: {mel: 45, feature_matching: 2, adversarial: 1}
  - name: discriminator
    probability: 0.67     # it sits out a third of the batches
