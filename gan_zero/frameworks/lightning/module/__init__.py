"""`GANZeroModule`, a shell over the schedule runner of `gan_zero.training`.

Start at `module`. Its `training_step` calls `driver`, which builds the runner and gives it Lightning as `trainer_loop`.
"""
