# A late discriminator, as autoencoders and vocoders use: the generator learns to reconstruct
# alone for 10,000 iterations, and only then does the game begin.
phases:
  - name: reconstruction  # calls reconstruction_loss
    player: generator
    stop: 10_000          # its last iteration is 9,999
  - name: discriminator
    start: 10_000
  - name: generator       # generator_loss returns reconstruction plus the adversarial term
    start: 10_000

players:
  generator:
    clip_norm: 1.0        # the new loss term arrives with large gradients
