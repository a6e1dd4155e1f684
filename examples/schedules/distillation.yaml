# Distribution-matching distillation of a diffusion model. The module has
#     players = ("student", "fake_score")
# The frozen teacher is in no optimizer, so it is not a player.
phases:
  - name: fake_score  # learns to denoise the student's samples, on every batch
  - name: student     # follows the teacher's score minus the fake score
    every: 5          # rarely, so that the fake score keeps up with it
    offset: 4
    micro_batches: 2  # three networks run in this phase: take half a batch at a time

players:
  student: {clip_norm: 10}
  fake_score: {clip_norm: 10}
