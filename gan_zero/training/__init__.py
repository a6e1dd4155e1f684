"""Running a schedule, and averaging weights, with no framework.

Start at `runner`, which runs the phases of one iteration. `loop.Loop` is all that it asks of the code around it.
"""
