"""Rank 0's buffers before a network's forward, unless its last forward had no gradients or ran under `no_sync`.

That is DDP's rule. But DDP's users unwrap a network to run it on one rank, and ours have nothing to unwrap. So the
ranks first try to agree on the forward, and one that the others don't make counts for nothing.
"""

import contextlib
import functools
import os
import threading
import weakref
import zlib
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from gan_zero import torch_private
from gan_zero.comm import collectives
from gan_zero.comm.calls import Priority
from gan_zero.comm.errors import CollectiveError
from gan_zero.comm.group import Group
from gan_zero.uncompiled import uncompiled
from gan_zero.zero.buffers.networks import Network, find_networks
from gan_zero.zero.stage3 import compiled
from gan_zero.zero.weights.checksum import host_checksum
from gan_zero.zero.weights.drift import differing

_DIGEST_BITS = 32
_End = Callable[[bool], None]
_Forward = tuple[Network, bool, bool]  # With whether it is in training mode, and whether it has gradients.


class Buffers:
    """Broadcasts the buffers of a model's networks. It does nothing on one rank, or if it is not `enabled`."""

    _suspensions = 0

    def __init__(self, group: Group, *, enabled: bool) -> None:
        self._group, self._is_enabled, self._is_one = group, enabled and group.size > 1, False
        self._networks: dict[str, Network] = {}
        self._step_hooks: list[RemovableHandle] = []
        self._thread = os.getpid(), threading.get_ident()
        # The player that stepped last, and the forward that was agreed on last since then.
        self._place: tuple[str | None, _Forward | None] = None, None
        self._history: set[tuple[Hashable, _Forward]] = set()  # Each forward that was agreed on, after its place.
        self._since_step: set[_Forward] = set()
        # For each block of `before_replay`: the networks that it calls, and whether it leaves them due.
        self._recorded: dict[Hashable, dict[Network, bool]] = {}
        self._recording: dict[Network, bool] | None = None
        self._in_replay = False
        self._in_no_sync: set[Network] = set()

    # Setting up.

    def follow(self, model: nn.Module, optimizers: Mapping[str, Optimizer]) -> None:
        """Find the model's networks: at the start, and whenever the model or the optimizers have changed."""
        known = self._networks
        self.close()
        if self._is_enabled:
            self._networks = find_networks(model, optimizers, known, as_one=self._is_one)
        if self._networks and not self._is_one:
            self.wrap_calls(anew=True)
            for name, optimizer in optimizers.items():
                self._step_hooks.append(optimizer.register_step_post_hook(functools.partial(self._after_step, name)))

    def treat_as_one(self, model: nn.Module) -> None:
        """Take the whole model for one network, whose forwards are the blocks of `model_forward`, as Lightning does."""
        self.close()
        self._is_one = True
        self.follow(model, {})

    def wrap_calls(self, *, anew: bool = False) -> None:
        """Have each network's call go through this object. `module.compile()` undoes that, so it is repeated."""
        for network in () if self._is_one else self._networks.values():
            if (module := network.called()) is not None and (anew or not torch_private.is_call_wrapped(module)):
                _set_wrapper(module, functools.partial(_begin, weakref.WeakMethod(self._begin), network))

    def close(self) -> None:
        """Leave the modules and the optimizers as they were found."""
        for network in () if self._is_one else self._networks.values():
            if (module := network.called()) is not None:
                _set_wrapper(module, None)
        while self._step_hooks:
            self._step_hooks.pop().remove()
        self._networks, self._recorded = {}, {}

    # Checkpoints. A resumed run must skip the broadcast that the saved one would have skipped.

    def not_due(self) -> list[str]:
        """Return the paths of the networks whose next forward has no broadcast. Collective."""
        if not (paths := list(self._networks)):
            return []
        return self._group.select("saving the buffers", paths, lambda path: not self._networks[path].is_due, on="any")

    def restore(self, not_due: Collection[str]) -> None:
        for path, network in self._networks.items():
            network.is_due = path not in not_due

    # Forwards.

    @classmethod
    @contextlib.contextmanager
    def suspended(cls) -> Iterator[None]:
        """A context in which a forward is like one of DDP's inner module: it counts for nothing."""
        cls._suspensions += 1
        try:
            yield
        finally:
            cls._suspensions -= 1

    @contextlib.contextmanager
    def no_sync(self, module: nn.Module) -> Iterator[None]:
        """A context like DDP's `no_sync`, for the networks in a module."""
        inside = set(module.modules()) if self._networks else ()
        entering = {network for network in self._networks.values() if network.module() in inside} - self._in_no_sync
        self._in_no_sync |= entering
        try:
            yield
        finally:
            self._in_no_sync -= entering

    @contextlib.contextmanager
    def model_forward(self, *, syncs: bool, on_all_ranks: bool) -> Iterator[None]:
        """A context for a forward after `treat_as_one`. It `syncs` if it has gradients and is not under `no_sync`."""
        network = self._networks.get("")
        if network is not None and network.is_due:
            if on_all_ranks:
                _broadcast(self._group, network.buffers().values())
            elif not self._try_broadcast(network, False):
                network = None
        yield
        if network is not None:
            network.is_due = syncs

    def _begin(self, network: Network) -> _End | None:
        """Do what DDP does before a forward. Returns what to call afterwards, with whether the forward succeeded."""
        if network.is_running or any(outer.is_running for outer in network.outer):
            return None
        if self._suspensions or self._in_replay or torch_private.is_exporting():
            return None
        syncs, before = torch.is_grad_enabled() and network not in self._in_no_sync, None
        if torch_private.in_backward():  # Activation checkpointing repeats a forward, amid the reductions.
            counts = syncs
        elif self._may_communicate():
            with torch_private.outside_func_transforms():
                counts = not network.is_due or self._try_broadcast(network, torch.is_grad_enabled())
                before = self._checksums_if_mistaken(network, gave_way=not counts)
        else:
            return None
        network.is_running = True

        @uncompiled
        def end(succeeded: bool) -> None:
            network.is_running = False
            if succeeded and before is not None:
                _refuse_changes(self._group, network, before)
            if succeeded and counts:
                network.is_due = syncs
                if self._recording is not None:
                    self._recording[network] = syncs

        return end

    def _checksums_if_mistaken(self, network: Network, *, gave_way: bool) -> dict[str, int] | None:
        """Return `_checksums` if this rank alone repeats a training forward that has had a broadcast since the step.

        The earlier one may then have been this rank's sample, which the others took for the forward of their batch.
        """
        has_gradients = torch.is_grad_enabled()
        if (network, True, has_gradients) not in self._since_step or not network.is_training():
            return None
        if not (gave_way or network.is_due or has_gradients) and network.buffers(with_statistics=False):
            gave_way = self._group.try_agree(f"repeating {network.name}'s forward", in_pass=True) is None
        return _checksums(network) if gave_way else None

    def _may_communicate(self) -> bool:
        if self._thread != (os.getpid(), threading.get_ident()):
            return False
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return False
        try:
            return self._group.process_group is not None
        except CollectiveError:  # The script has destroyed it, and goes on to draw samples.
            return False

    def _try_broadcast(self, network: Network, has_gradients: bool) -> bool:
        """Broadcast a network's buffers if all ranks are about to run it, and return whether they are."""
        is_training = network.is_training()
        forward, (player, last) = (network, is_training, has_gradients), self._place
        # Of ranks at different forwards, those wait on that look most like the training loop, and the rest run alone.
        is_usual = (self._place, forward) in self._history or (not last and ((None, None), forward) in self._history)
        priority = Priority.TRAINING * is_usual + (is_training << 2 | has_gradients << 1 | (self._group.rank > 0))
        what, buffers = f"broadcasting the buffers of {network.name}", network.buffers()
        key = is_training << 1 | has_gradients
        union = self._group.try_agree(what, _digest(buffers), key=key, priority=priority, in_pass=True)
        if union is None:
            return False
        self._history.add((self._place, forward))
        self._place = player, forward
        self._since_step.add(forward)
        buffers = self._alike(what, buffers, union)
        if self._recording is not None and network in self._recording:
            self._refuse_second_broadcast(network, buffers)
        _broadcast(self._group, buffers.values())
        network.note_forward()
        return True

    def _alike(self, what: str, buffers: dict[str, Tensor], union: int) -> dict[str, Tensor]:
        """Return the buffers that have one shape on all ranks. A cache that follows a rank's inputs may not."""
        if not (union & union >> _DIGEST_BITS) % 2**_DIGEST_BITS:
            return buffers
        first, *others = self._group.collect(what, _describe(buffers))
        return {name: buffers[name] for name in first if all(other.get(name) == first[name] for other in others)}

    # Forwards that Python does not see.

    @contextlib.contextmanager
    def before_replay(self, block: Hashable) -> Iterator[None]:
        """A context for code that is compiled or captured, and so can't broadcast. Collective.

        The first time, it runs eagerly, which shows the networks that it calls. Later, they get one broadcast up front.
        """
        if not self._networks or self._is_one or self._in_replay or self._recording is not None:
            yield
        elif (calls := self._recorded.get(block)) is None:
            self._recording = calls = {}
            try:
                with torch.compiler.set_stance("force_eager"):
                    yield
            finally:
                self._recording = None
            self._recorded[block] = calls
        else:
            # It may come to call other networks too, and a broadcast that is due does no harm by being early.
            covered = {other for network in calls for other in network.outer | network.inner}
            self._broadcast_due([each for each in self._networks.values() if each in calls or each not in covered])
            self._in_replay = True
            try:
                yield
            finally:
                self._in_replay = False
            for network, is_due in calls.items():
                network.is_due = is_due
                network.note_forward()

    def _refuse_second_broadcast(self, network: Network, buffers: dict[str, Tensor]) -> None:
        """Raise if a broadcast between two calls in a block of `before_replay` matters. Collective."""
        names = [name for name in network.buffers(with_statistics=False) if name in buffers]
        differs = differing(self._group, [buffers[name] for name in names], "comparing buffers")
        if any(differs):
            raise RuntimeError(
                f"A phase calls {network.name} twice, and the first call leaves "
                f"{names[differs.index(True)]} different on each rank. DDP would broadcast it in between, which "
                "`compile` and `cuda_graph` can't. Call the network once, or remove that key from the phase, or pass "
                "`forward_sync_buffers=False` to let each rank keep its own buffers."
            )

    @uncompiled
    def _after_step(self, player: str, *_: Any) -> None:
        """Broadcast for the networks that are trained through a method or inside compiled code. Collective."""
        self._place = player, None
        self._since_step.clear()
        for network in self._networks.values():
            if player in network.seen_by:
                if not network.seen_by[player]:
                    network.is_unseen = network.is_due = True
                network.seen_by[player] = False
        self._broadcast_due([network for network in self._networks.values() if network.is_unseen and network.seen_by])

    def _broadcast_due(self, networks: list[Network]) -> None:
        """Make one broadcast for those of these networks that are due on every rank. Collective."""
        if not networks:
            return
        what, buffers = "broadcasting buffers", [network.buffers() for network in networks]
        not_due = sum(1 << index for index, network in enumerate(networks) if not network.is_due)
        digest = _digest({name: buffer for each in buffers for name, buffer in each.items()})
        union = self._group.agree(what, not_due << 2 * _DIGEST_BITS | digest)
        due = (each for index, each in enumerate(buffers) if not union >> (2 * _DIGEST_BITS + index) & 1)
        alike = self._alike(what, {name: buffer for each in due for name, buffer in each.items()}, union)
        _broadcast(self._group, alike.values())


@uncompiled
def _begin(method: "weakref.WeakMethod[Callable[[Network], _End | None]]", network: Network) -> _End | None:
    return None if (begin := method()) is None else begin(network)


def _checksums(network: Network) -> dict[str, int]:
    """Return a checksum of each buffer that a training forward may read. It waits for the device."""
    with torch_private.outside_func_transforms():
        return {name: host_checksum(buffer) for name, buffer in network.buffers(with_statistics=False).items()}


def _refuse_changes(group: Group, network: Network, before: Mapping[str, int]) -> None:
    """Raise on all ranks if this one's forward has changed a buffer, after `Buffers._checksums_if_mistaken`."""
    changed = [name for name, now in _checksums(network).items() if before.get(name, now) != now]
    if not changed:
        return
    try:
        raise RuntimeError(
            f"This rank has run {network.name} in training mode more often than the others, and each run changes "
            f"{changed[0]}. gan_zero can't tell which was the batch's, before which DDP would broadcast the buffers. "
            "Call `eval()` to sample on one rank, or call `gan_zero.barrier(module)` on every rank after it."
        )
    except RuntimeError:
        with contextlib.suppress(CollectiveError):  # The others are at another call, so they raise and quote this.
            group.agree("stopping")
        raise


def _set_wrapper(module: nn.Module, begin: Callable[[], _End | None] | None) -> None:
    """Wrap or unwrap a module's call, beneath stage 3's wrapper if it has that."""
    was_wrapped = compiled.unwrap(module)
    torch_private.wrap_call(module, begin)
    if was_wrapped:
        compiled.wrap(module)


def _describe(buffers: Mapping[str, Tensor]) -> dict[str, tuple[Any, ...]]:
    return {name: (*buffer.shape, buffer.dtype, buffer.is_cpu) for name, buffer in buffers.items()}


def _digest(buffers: Mapping[str, Tensor]) -> int:
    """Return a digest of the shapes beside its complement. Where ranks differ, the union has a bit set in both."""
    digest = zlib.crc32(repr(_describe(buffers)).encode())
    return digest << _DIGEST_BITS | ~digest % 2**_DIGEST_BITS


def _broadcast(group: Group, buffers: Iterable[Tensor]) -> None:
    """Give every rank the values of rank 0, unseen by autograd, which may have saved these tensors."""
    buffers = list(buffers)
    with torch.inference_mode(any(each.is_inference() for each in buffers)):
        collectives.broadcast(group, buffers)
