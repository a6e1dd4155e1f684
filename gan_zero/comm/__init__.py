"""Everything between the ranks. No other package asks torch for the default process group.

Start at `group.Group`, which the rest of the package is handed.

| Job                                           | Files                                                     |
|-----------------------------------------------|-----------------------------------------------------------|
| Moving tensors                                | `collectives`, among the `subgroups` that `hybrid` makes  |
| Checking that the ranks' collectives match    | `agreement` on `calls`, sent along a `tree`               |
| Skipping that check in a pass that repeats    | `trace`, `repeated`                                       |
| Ending a wait for a rank that will never come | `watcher`, which reads the signs of `liveness`            |
| Starting                                      | `launch`, `rendezvous`, `connection`, `network`           |
"""
