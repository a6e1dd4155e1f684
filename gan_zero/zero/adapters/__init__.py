"""All that touches DeepSpeed, private names included. Importing this checks that its version was tested."""

from gan_zero.zero.adapters.compatibility import import_deepspeed

import_deepspeed()
