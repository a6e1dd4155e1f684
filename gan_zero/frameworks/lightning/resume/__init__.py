"""What it takes for Lightning's loops and callbacks to stop together and to resume exactly.

Start at `loops`, whose `position` is what each rank saves, with the help of `data_position` and `logged_values`.
`monitors` has the ranks checkpoint and stop early alike, and `signals` saves on SIGTERM and on SLURM's notice.
"""
