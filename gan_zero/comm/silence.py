"""Which ranks' heartbeats have stopped, without every rank reading them all.

A rank listens to the next one, and further on only while those are quiet. It reports a silence on the store, with the
last beat. The others believe the report for as long as that beat is still the last.
"""

from gan_zero.comm.heartbeats import BEAT_SECONDS, LEFT, Heartbeats

_QUIET_SECONDS = 4 * BEAT_SECONDS


class Silences:
    def __init__(self, heartbeats: Heartbeats) -> None:
        self._heartbeats = heartbeats
        self._reach = 1  # How many of the next ranks this one listens to.
        self._heard: dict[int, tuple[int, float]] = {}  # The number of a rank's last beat, and when it came.
        self.read_at = 0.0

    def listen(self, clock: float, *, is_asked: bool) -> None:
        """`is_asked` if this rank wants to know of silences that others have found."""
        heartbeats, known = self._heartbeats, dict(self._heard)
        neighbours = [(heartbeats.rank + 1 + step) % heartbeats.size for step in range(self._reach)]
        must_report = not set(neighbours).isdisjoint(self._quiet(self.read_at))
        report = heartbeats.store.get("silent") if is_asked or must_report else None
        for rank, number, seconds in report or ():
            known[rank] = max(known.get(rank, (-1, 0.0)), (number, clock - seconds), key=_later_beat_longer_ago)
        beats = heartbeats.read_of({*neighbours, *known} - {heartbeats.rank})
        numbers = {rank: beat.number for rank, beat in beats.items() if beat.words != LEFT}
        same = {rank: known[rank] for rank in numbers.keys() & known.keys() if known[rank][0] == numbers[rank]}
        self._heard = {rank: (numbers[rank], clock) for rank in neighbours if rank in numbers} | same
        self.read_at = clock
        beating = (step for step, rank in enumerate(neighbours, 1) if rank in numbers and rank in known.keys() - same)
        self._reach = next(beating, min(2 * self._reach, heartbeats.size - 1))
        if must_report:
            heartbeats.store.set(
                "silent", [(rank, same[rank][0], clock - same[rank][1]) for rank in self._quiet(clock)]
            )

    def find(self, clock: float, seconds: float) -> list[int]:
        """Every quiet rank, once one has been silent that long. A silent store makes all seem so."""
        if clock - self.read_at > seconds:
            return [rank for rank in range(self._heartbeats.size) if rank != self._heartbeats.rank]
        return self._quiet(clock) if any(clock - at > seconds for _, at in self._heard.values()) else []

    def _quiet(self, clock: float) -> list[int]:
        return sorted(rank for rank, (_, at) in self._heard.items() if clock - at > _QUIET_SECONDS)


def _later_beat_longer_ago(heard: tuple[int, float]) -> tuple[int, float]:
    return heard[0], -heard[1]
