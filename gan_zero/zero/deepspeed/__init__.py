"""All that touches DeepSpeed, private names included. Start at `engine`. Importing this checks its version."""

from gan_zero.zero.deepspeed.version import import_deepspeed

import_deepspeed()
