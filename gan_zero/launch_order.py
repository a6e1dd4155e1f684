"""Having NCCL start the collectives of all communicators in the order in which the host launched them.

gan_zero's gathers and reductions run beside the user's collectives, such as those of `SyncBatchNorm`, on another
communicator. If two GPUs started them in different orders, each could wait for the other for ever.
"""

import os
import sys

_VARIABLE = "NCCL_LAUNCH_ORDER_IMPLICIT"


def request() -> None:
    """Ask NCCL for that order, unless it is too late. NCCL reads the variable once, so this runs on import."""
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_initialized():
        os.environ.setdefault(_VARIABLE, "1")


def is_kept_by_nccl() -> bool:
    """Whether NCCL has been asked to keep that order."""
    return os.environ.get(_VARIABLE) == "1"
