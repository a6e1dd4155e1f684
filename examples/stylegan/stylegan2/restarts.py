"""Finding the run that this job was training before `torchrun --max-restarts` started it again.

torchrun's store lasts exactly as long as the job, so the run's folder is noted there.
"""

import os
from pathlib import Path

from torch.distributed import TCPStore

from .errors import InputError

_KEY = "stylegan/run"


def remember_run(run: Path) -> None:
    if (store := _torchruns_store()) is not None:
        store.set(_KEY, os.fsencode(run.absolute()))
        store.wait([_KEY])  # `set` does not wait for the store.


def checkpoint_of_earlier_attempt() -> Path | None:
    """The newest checkpoint of the run that this job has trained so far, if it has one."""
    if (store := _torchruns_store()) is None or not store.check([_KEY]):
        return None
    last = Path(os.fsdecode(store.get(_KEY)), "last.ckpt")
    return last if last.is_dir() else None


def require_first_attempt() -> None:
    """Refuse to start from nothing after a restart, if the earlier attempt had no store to note its run on."""
    if _torchruns_store() is None and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0":
        raise InputError(
            "torchrun has restarted this job, but shares no store with it, so the run that it was training is unknown. "
            "Continue that run with --resume, and leave TORCH_DISABLE_SHARE_RDZV_TCP_STORE unset."
        )


def _torchruns_store() -> TCPStore | None:
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    return TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
