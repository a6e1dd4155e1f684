"""What stage 3 gathers, keeps whole and sends between the hosts."""

import contextlib
from unittest import mock

from torch.multiprocessing.reductions import StorageWeakRef

from gan_zero.comm.group import Group
from gan_zero.zero.stage3.gather import GatheredWeights
from gan_zero.zero.stage3.parameter import ShardedParameter


def sizes(tiny=None, **keys):
    """A `deepspeed_config` with these `stage3_` keys, in which tensors of up to `tiny` elements stay whole."""
    keys |= {} if tiny is None else {"param_persistence_threshold": tiny}
    return {"zero_optimization": {f"stage3_{key}": value for key, value in keys.items()}}


def whole_names(model):
    return {name for name, param in model.named_parameters() if type(param) is not ShardedParameter}


class Gathers(list):
    """The name of each weight that is gathered in order to be used, as often as it is."""

    def __init__(self):
        super().__init__()
        self.collectives, self.bytes, self.rounded = 0, 0, set()


@contextlib.contextmanager
def watching_gathers():
    """Gives the `Gathers` meanwhile."""
    names, request = Gathers(), GatheredWeights.request

    def note(self, precisions):
        before = dict(self.held)
        request(self, precisions)
        added = [shard for shard in precisions if self.held[shard] != before.get(shard)]
        names.extend(shard.name for shard in added)
        names.rounded.update(shard.name for shard in added if self.held[shard])
        names.bytes += sum(shard.stub.nbytes // (2 if self.held[shard] else 1) for shard in added)
        names.collectives += bool(added)

    with mock.patch.object(GatheredWeights, "request", note):
        yield names


@contextlib.contextmanager
def watching_memory():
    """Gives a function: how many bytes of the weights gathered meanwhile are still alive, whoever holds them."""
    storages, hold = [], GatheredWeights.hold

    def note(self, shard, whole):
        storages.append((StorageWeakRef(whole.untyped_storage()), whole.nbytes))
        hold(self, shard, whole)

    with mock.patch.object(GatheredWeights, "hold", note):
        yield lambda: sum(size for storage, size in storages if not storage.expired())


@contextlib.contextmanager
def watching_agreements():
    """Gives what the ranks agree on, other than gathers and reductions."""
    topics, agree = [], Group.agree

    def note(self, what, *args, **kwargs):
        if not what.startswith(("gathering", "reducing")):
            topics.append(what)
        return agree(self, what, *args, **kwargs)

    with mock.patch.object(Group, "agree", note):
        yield topics
