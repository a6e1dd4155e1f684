"""What is logged of each player by default. Nothing here reads a value from the device."""

from collections.abc import Hashable, Iterable, Sequence

import torch
from torch import Tensor

from gan_zero.zero.skips import Skips


class GradientNorm:
    """The norm of a player's gradients in its last update, before any clipping. It is added up only when asked for."""

    def __init__(self) -> None:
        self._is_new = False
        self._measured: list[tuple[Sequence[Hashable], Tensor]] = []  # For the coming update, the earliest first.
        self._backwards = 0
        self._latest: list[tuple[Sequence[Hashable], Tensor]] = []

    def note_unclipped(self, keys: Iterable[Hashable], norms: Tensor, backwards: int) -> None:
        """Keep the norms of gradients that the user is about to clip, after this many backwards in all."""
        if backwards != self._backwards:  # The earlier ones are of other gradients.
            self._measured, self._backwards = [], backwards
        self._measured.append((list(keys), norms))

    def note_update(self, keys: Iterable[Hashable], norms: Tensor) -> None:
        """Keep the norms of all the gradients of an update. Those that were clipped before keep their earlier norm."""
        self._latest, self._measured = [*self._measured, (list(keys), norms)], []
        self._is_new = True

    def forget_unclipped(self) -> None:
        self._measured = []

    def take_news(self) -> bool:
        """Return whether there has been an update since the last call."""
        is_new, self._is_new = self._is_new, False
        return is_new

    def total(self) -> Tensor | None:
        """Return the Euclidean norm over all the gradients, or `None` before the first update."""
        if not self._latest:
            return None
        (keys, first), (all_keys, last) = self._latest[0], self._latest[-1]
        if keys == all_keys:
            return torch.linalg.vector_norm(first)
        earliest = {key: norm for keys, norms in reversed(self._latest) for key, norm in zip(keys, norms, strict=True)}
        return torch.linalg.vector_norm(torch.stack([earliest[key].to(last) for key in all_keys]))


def player_metrics(player: str, norm: GradientNorm, skips: Skips, scale: float | Tensor | None) -> dict[str, Tensor]:
    """Return a player's metrics by the names that they are logged under. It has none before its first update.

    What the host knows stays on the CPU, since copying a number to a GPU waits for that.
    """
    if (total := norm.total()) is None:
        return {}
    metrics = {f"grad_norm/{player}": total, f"skipped/{player}": skips.total_as_tensor()}
    if scale is not None:
        device = scale.device if isinstance(scale, Tensor) else "cpu"
        # Under "16-true", Lightning makes fp16 the default dtype, which can't hold the first scale.
        metrics[f"loss_scale/{player}"] = torch.as_tensor(scale, dtype=torch.float32, device=device)
    return metrics
