# Five updates of the critic to one of the student, so that the critic keeps up with the student's samples.
# The teacher is in no optimizer, so it is not a player.
phases:
  - name: critic
  - {name: student, every: 5}

players:
  critic: {clip_norm: 10}
  student: {clip_norm: 10}
