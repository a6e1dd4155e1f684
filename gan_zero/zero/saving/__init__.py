"""Between what a rank holds and what a checkpoint holds.

Start at `snapshot`, which says what is saved, and `restore`, which reads it back. A new field goes into both.
`loader_position` is the place in the data, for `GANZero.save` and for the frameworks alike.
"""
