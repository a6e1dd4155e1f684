"""Saving and stopping on SIGTERM, and on SLURM's notice that time is up.

A signal may reach one rank alone, in the middle of a collective. So a handler only sets a flag, and the ranks compare
their flags at the end of the batch.
"""

import contextlib
import functools
import itertools
import logging
import multiprocessing
import operator
import os
import signal
import subprocess
import threading
import weakref
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from types import FrameType
from typing import Any

from gan_zero.checkpoint import CheckpointError
from gan_zero.frameworks.lightning import private
from gan_zero.frameworks.lightning.namespace import fabric, lightning
from gan_zero.frameworks.lightning.resume import on_stores

_log = logging.getLogger(__name__)

TERMINATE, REQUEUE = 1, 2
WIDTH = 2
_STOPPED = "gan_zero: stopped by a signal"


class SignalConnector:
    """A signal connector that only sets flags. It replaces Lightning's, whose handlers run collectives."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._replaced = trainer, private.signal_connector(trainer)
        self._earlier: dict[int, Any] = {}
        self.flags, self.received_sigterm = 0, False
        self._sigterm_flag, self._is_training, self._is_noting = TERMINATE, False, False

    def start(self) -> None:
        """Note SLURM's notice from now on. Outside `fit` there is nothing to save, and signals keep their effect."""
        if self._trainer.state.fn != "fit" or not _in_main_thread():
            return
        # After Ctrl-C, Lightning ignores SIGINT.
        self._earlier = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        number = _requeue_signal(self._trainer)
        if number is not None and signal.getsignal(number) in (None, signal.SIG_DFL):
            self._earlier[number] = signal.getsignal(number)
            if number == signal.SIGTERM:
                self._sigterm_flag = REQUEUE
            else:
                signal.signal(number, functools.partial(self._note, REQUEUE))

    def defer_sigterm(self, defers: bool) -> None:
        """Have SIGTERM set a flag, or give it its usual effect. Once training has begun, it always sets the flag."""
        if self._earlier and not self._is_training and _in_main_thread():
            if (current := signal.getsignal(signal.SIGTERM)) != self._note_sigterm:  # A hook may have set its own.
                self._earlier[signal.SIGTERM] = current
            usual = self._earlier[signal.SIGTERM] or signal.SIG_DFL
            signal.signal(signal.SIGTERM, self._note_sigterm if defers else usual)

    def register_signal_handlers(self) -> None:
        """Defer SIGTERM for the rest of the run. Lightning calls this as training begins."""
        self.defer_sigterm(True)
        self._is_training = True

    def teardown(self) -> None:
        """Put the earlier handlers back. A SIGTERM that came when training was over has its usual effect now."""
        for number, handler in self._earlier.items():
            if handler is not None:  # Else it was set outside Python, and can't be set again.
                signal.signal(number, handler)
        self._replaced.received_sigterm = self.received_sigterm
        private.set_signal_connector(self._trainer, self._replaced)
        unanswered = self.flags & TERMINATE and self._trainer.state.status == "running"
        if unanswered and self._earlier[signal.SIGTERM] == signal.SIG_DFL:
            signal.raise_signal(signal.SIGTERM)

    def _note_sigterm(self, number: int, frame: Any) -> None:
        self._note(self._sigterm_flag, number, frame)

    def _note(self, flag: int, number: int, frame: Any) -> None:
        if self._is_noting:  # A hook's handler may call the one that it replaced, which is this one.
            return
        if not self.flags & flag:
            with contextlib.suppress(OSError):  # Not `print`, which the signal may have interrupted.
                os.write(2, f"{signal.Signals(number).name}: saving at the end of this batch.\n".encode())
        self.flags |= flag
        if callable(earlier := self._earlier.get(number)):
            self._is_noting = True
            try:
                earlier(number, frame)
            finally:
                self._is_noting = False


def install_handlers(trainer: Any) -> None:
    """Install the signal handlers, sooner than Lightning would: loading a checkpoint may take minutes."""
    if isinstance(earlier := private.signal_connector(trainer), SignalConnector):  # A run failed while tearing down.
        earlier.flags = 0
        earlier.teardown()
    private.set_signal_connector(trainer, connector := SignalConnector(trainer))
    connector.start()


@contextlib.contextmanager
def waiting(trainer: Any) -> Iterator[None]:
    """Let SIGTERM end a rank that waits in this block before training, since the others may never come.

    The first barrier follows `prepare_data`. Until its end, SIGTERM has its usual effect too.
    """
    connector = trainer and private.signal_connector(trainer)
    defer = connector.defer_sigterm if isinstance(connector, SignalConnector) else lambda defers: None
    defer(False)
    yield
    defer(True)


def received(trainer: Any) -> int:
    """Return the flags of the signals that this rank has received."""
    return private.signal_connector(trainer).flags


def stop_if_signalled(trainer: Any, flags: int) -> None:
    """If any of the ranks' flags is set, save and leave `fit` as Lightning does on SIGTERM. Collective."""
    if not flags & (TERMINATE | REQUEUE):
        return
    _save(trainer)
    if flags & REQUEUE:
        for logger in trainer.loggers:
            logger.save()
        requeued = trainer.is_global_zero and _requeue()
        requeued = trainer.strategy.group.from_rank_0("requeueing the job", requeued, within_timeout=True)
        if not requeued and not flags & TERMINATE:
            private.signal_connector(trainer).flags &= ~REQUEUE
            return
    private.signal_connector(trainer).received_sigterm = True
    raise lightning(trainer, "utilities.exceptions").SIGTERMException


def _save(trainer: Any) -> None:
    """Save where the next start will look: by itself under SLURM, or with `ckpt_path="last"`. Collective."""
    strategy, paths = trainer.strategy, []
    callbacks = [callback for callback in trainer.checkpoint_callbacks if hasattr(callback, "save_as_last")]
    callbacks.sort(key=lambda callback: (callback.save_weights_only, not callback.save_last))
    if on_slurm := _requeue_signal(trainer) is not None:
        paths.append(private.next_slurm_path(trainer))
        trainer.save_checkpoint(paths[-1], weights_only=False)
    if callbacks and (callbacks[0].save_last or not on_slurm):
        paths.append(callbacks[0].save_as_last(trainer))
    elif not callbacks:
        names = itertools.chain(["last.ckpt"], (f"last-v{version}.ckpt" for version in itertools.count(1)))
        candidates = (os.path.join(trainer.default_root_dir, name) for name in names)
        with strategy.group.together("looking for a free name", error_type=CheckpointError):
            path = next(path for path in candidates if strategy.is_own_path(path) or not on_stores.is_taken(path))
        path, own = strategy.group.from_rank_0(
            "choosing a name", (path, strategy.is_own_path(path)), within_timeout=True
        )
        if own or not on_slurm:
            paths.append(path)
            trainer.save_checkpoint(path, weights_only=False)
    strategy.sharded.writer.wait()
    if trainer.is_global_zero:
        _log.warning("Saved step %d to %s after a signal.", trainer.global_step, " and ".join(paths))


def _requeue() -> bool:
    """Ask SLURM to requeue this job, and return whether it did."""
    job = os.environ.get("SLURM_JOB_ID", "")
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        subprocess.run(["scontrol", "requeue", job], check=True, timeout=30)
    except (OSError, subprocess.SubprocessError) as error:
        _log.error("Could not requeue job %s, so training goes on. Submit it again once it has ended. %s", job, error)
        return False
    return True


def _requeue_signal(trainer: Any) -> Any:
    environment = trainer.strategy.cluster_environment
    return environment.requeue_signal if getattr(environment, "auto_requeue", False) else None


def _in_main_thread() -> bool:
    """Whether this is the main thread, the only one that may set a handler."""
    return threading.current_thread() is threading.main_thread()


def shield_workers(loader: Any, trainer: Any, changes: contextlib.ExitStack) -> None:
    """Make a loader's workers ignore the job's signals, until `changes` closes.

    SLURM and `kill -- -GROUP` signal the workers too, and their death would raise before the save.
    """
    if not getattr(loader, "num_workers", 0) or not hasattr(loader, "worker_init_fn") or trainer.state.fn != "fit":
        return
    if not isinstance(loader.worker_init_fn, _ShieldedStart):
        loader.worker_init_fn = _ShieldedStart(loader.worker_init_fn, trainer)
        changes.callback(_unshield, weakref.ref(loader))  # A run that reloads its data must not keep every loader.


def _unshield(reference: weakref.ref[Any]) -> None:
    if (loader := reference()) is not None and isinstance(loader.worker_init_fn, _ShieldedStart):
        loader.worker_init_fn = loader.worker_init_fn.replaced


class _ShieldedStart:
    """A `worker_init_fn` that blocks signals, and then calls the one that it replaced."""

    def __init__(self, replaced: Callable[[int], None] | None, trainer: Any) -> None:
        self.replaced = self._start = replaced
        self._requeue_signal = _requeue_signal(trainer)
        # For `seed_everything(workers=True)`, which Lightning applies only to a loader that has no function.
        if replaced is None and int(os.environ.get("PL_SEED_WORKERS", 0)):
            seed = fabric(trainer, "utilities.seed").pl_worker_init_function
            self._start = functools.partial(seed, rank=trainer.global_rank)

    def __call__(self, worker: int) -> None:
        _start_worker(self._start, self._requeue_signal, worker)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as the user's own function, since a saved or copied loader is in no run."""
        return operator.getitem, ([self.replaced], 0)

    def reduce_for_worker(self) -> tuple[Any, ...]:
        """Pickle in full, for a worker that is spawned."""
        return functools.partial, (_start_worker, self._start, self._requeue_signal)


ForkingPickler.register(_ShieldedStart, _ShieldedStart.reduce_for_worker)


def _start_worker(start: Callable[[int], None] | None, requeue_signal: int | None, worker: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A terminal sends Ctrl-C to the workers too. The rank answers it.
    if requeue_signal is not None:
        signal.signal(requeue_signal, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_exit_on_sigterm_from_rank, daemon=True).start()
    if start is not None:
        start(worker)


def _exit_on_sigterm_from_rank() -> None:
    rank = multiprocessing.parent_process()
    while rank is not None and signal.sigwaitinfo([signal.SIGTERM]).si_pid != rank.pid:
        pass
    os._exit(0)


def forward_sigterm(launcher: Any) -> None:
    """Make a launcher whose own process is no rank pass SIGTERM on, and end when its ranks have stopped."""
    launcher.launch = functools.partial(_launch, launcher)


def _launch(launcher: Any, function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
    if trainer is None or trainer.state.fn != "fit":
        return type(launcher).launch(launcher, function, *args, trainer=trainer, **kwargs)
    parent = os.getpid()

    def relay(number: int, frame: FrameType | None) -> None:
        if os.getpid() == parent:  # Forked ranks inherit this handler.
            launcher.kill(number)

    with contextlib.ExitStack() as stack:
        if _in_main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, relay))
        function = functools.partial(_until_stopped, trainer, function)
        result = type(launcher).launch(launcher, function, *args, trainer=trainer, **kwargs)
    if isinstance(result, str) and result == _STOPPED:
        raise lightning(trainer, "utilities.exceptions").SIGTERMException
    return result


def _until_stopped(trainer: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except lightning(trainer, "utilities.exceptions").SIGTERMException as stop:
        private.interrupt(trainer, stop)
        return _STOPPED
