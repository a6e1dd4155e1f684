"""The error for ranks that are lost or out of step, and helpers for its messages."""

from collections.abc import Iterable, Sequence

_QUOTE_CHARACTERS = 1000
_VALUES_LISTED = 4
_CONNECTION_SIGNS = (
    "Connection closed by peer",
    "Connection reset by peer",
    "Broken pipe",
    "caused pair closure",
    "ncclRemoteError",
)


class CollectiveError(RuntimeError):
    """Ranks failed to do something together. `missing` lists those that never arrived, or died."""

    __module__ = "gan_zero"  # The public path, for pickles.
    follows_failure = False  # Whether another rank has raised in a block that all ranks run, and waits at its end.

    def __init__(self, message: str, missing: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.missing = tuple(missing)


def is_lost_connection(error: BaseException | None) -> bool:
    """Whether this is how gloo or NCCL says that another rank has gone."""
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in _CONNECTION_SIGNS)


def is_timeout(error: BaseException) -> bool:
    """Whether this is how gloo says that the process group's timeout has run out."""
    return "Timed out waiting" in str(error)


def quote(error: BaseException) -> str:
    """The error's type and message, cut short enough to send to other ranks."""
    return f"{type(error).__name__}: {error}"[:_QUOTE_CHARACTERS]


def name_ranks(ranks: Iterable[int]) -> str:
    """Ranks in words, such as "rank 1" or "ranks 0, 2, 4-7"."""
    ordered = sorted(ranks)
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {', '.join(parts)}"


def by_text(texts: Iterable[str | None]) -> list[tuple[str, str]]:
    """Each distinct text of a list in rank order, after the ranks that have it: `("ranks 0, 2", "saving")`."""
    ranks: dict[str, list[int]] = {}
    for rank, text in enumerate(texts):
        if text is not None:
            ranks.setdefault(text, []).append(rank)
    return [(name_ranks(holders), text) for text, holders in ranks.items()]


def by_rank(values: Iterable[object]) -> str:
    """Describe a list in rank order by its first few distinct values: "ranks 0, 2: a; rank 1: b"."""
    return "; ".join(f"{ranks}: {text}" for ranks, text in by_text(map(str, values))[:_VALUES_LISTED])


def first_differing(values: Sequence[object]) -> int | None:
    """Return the lowest rank whose value in this list differs from rank 0's, or `None` if all are equal."""
    return next((rank for rank in range(1, len(values)) if values[rank] != values[0]), None)


def did_not_reach(missing: Iterable[int], what: str, detail: str, *, may_be_slow: bool = True) -> CollectiveError:
    """The error for a collective call of the user's that these ranks have not made."""
    return CollectiveError(
        f"{name_ranks(missing).capitalize()} did not reach {what}{detail}. It is collective: call {what} on every "
        "rank, not only under a condition such as `if rank == 0`."
        + (" If a rank was merely slow, raise `collective_timeout`." if may_be_slow else ""),
        missing,
    )
