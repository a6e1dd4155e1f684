"""Ctrl-C saves and stops, by way of the strategy's answer to SIGTERM."""

import os
import signal


class SaveOnInterrupt:
    """Makes Ctrl-C save and stop. One that comes before `ready` waits for it, and a second stops at once."""

    def __enter__(self) -> "SaveOnInterrupt":
        self._rank, self._ready, self._pressed = os.getpid(), False, False
        self._earlier = signal.signal(signal.SIGINT, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        signal.signal(signal.SIGINT, self._earlier)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])

    def shield_new_ranks(self) -> None:
        """Block Ctrl-C. The ranks that this process starts inherit that, so they survive it while they import torch."""
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])

    def ready(self, *_: object, **__: object) -> None:
        """Start to act on Ctrl-C. Call it once the strategy listens for SIGTERM."""
        self._ready = True
        if self._pressed:
            signal.raise_signal(signal.SIGTERM)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])

    def _handle(self, *_: object) -> None:
        if os.getpid() != self._rank:  # a forked loader, which the terminal signals too
            return
        self._pressed = True
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if os.environ.get("LOCAL_RANK", "0") == "0":
            os.write(2, b"\nCtrl-C: stopping as on SIGTERM. Press it again to stop without saving.\n")
        if self._ready:
            signal.raise_signal(signal.SIGTERM)
