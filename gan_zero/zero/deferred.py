"""`DeferredRead`: reading a small tensor from the GPU without waiting for it."""

from typing import Any

import torch
from torch import Tensor


class DeferredRead:
    """Starts to copy a tensor to the host. Read it a step later, when the copy has long been made."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True)
        self._event = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def tolist(self) -> Any:
        if self._event is not None:
            self._event.synchronize()
        return self._copy.tolist()
