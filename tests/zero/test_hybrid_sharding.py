"""`shard_size`: the state is sharded within each run of ranks, and replicated across them."""

import pytest
from parity import check, every_device

sharded_stages = pytest.mark.parametrize("stage", [1, 2, 3])


@sharded_stages
@every_device
def test_two_replicas_of_two_shards_train_as_plain_torch(ranks, stage, device):
    ranks.on(device, 4).run(check, stage, device=device, shard_size=2)
