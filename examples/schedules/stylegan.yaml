# StyleGAN2's lazy regularisation: the two costly penalties run as rare updates of their own.
# `lazy` multiplies a penalty by its `every`, and makes up for the extra updates in its player's
# optimizer: lr x c and betas ^ c, with c = 4/5 for the generator and 16/17 for the discriminator.
phases:
  - name: generator
  - name: path_length    # calls path_length_loss
    player: generator
    every: 4
    lazy: true
  - name: discriminator
  - name: r1             # calls r1_loss
    player: discriminator
    every: 16
    lazy: true

# Clean NaN and infinite gradients and carry on, rather than skip the update.
players:
  generator: {nonfinite: zero}
  discriminator: {nonfinite: zero}
