"""`DeferredRead`: reading a small tensor from the GPU without waiting for it."""

from typing import Any

import torch
from torch import Tensor


class DeferredRead:
    """Starts to copy a tensor to the host. Read it a step later, when that costs no wait."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True)
        self._event = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    @property
    def is_ready(self) -> bool:
        return self._event is None or self._event.query()

    def tolist(self) -> Any:
        """Return the values, after waiting for the copy if it has not been made."""
        if not self.is_ready:
            assert self._event is not None
            self._event.synchronize()
        return self._copy.tolist()
