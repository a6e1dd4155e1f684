phases:
  - name: generator
  - {name: path_length, player: generator, every: 4, lazy: true}
  - name: discriminator
  - {name: r1, player: discriminator, every: 16, lazy: true}
players:
  generator: {nonfinite: zero}
  discriminator: {nonfinite: zero}
