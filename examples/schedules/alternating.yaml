# Alternating batches: the discriminator learns from batches 0, 2, 4, ...
# and the generator from batches 1, 3, 5, ..., so they never share one.
phases:
  - name: discriminator  # calls discriminator_loss
    every: 2
    offset: 0
  - name: generator      # calls generator_loss
    every: 2
    offset: 1
