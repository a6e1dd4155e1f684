# WGAN's 5 to 1: five updates of the critic, each on a fresh batch, then one of the generator.
# `repeat: 5` on the critic would instead show it the same batch five times.
phases:
  - name: discriminator  # the critic; put the gradient penalty in its loss
  - name: generator
    every: 5
    offset: 4            # iterations 4, 9, 14, ..., after the critic's fifth update
