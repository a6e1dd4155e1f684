"""`process_group`: several models in one job, each trained by ranks of its own."""

import pytest
import torch
import torch.distributed as dist
from parity import SMALL, assert_same, every_device
from plain_torch import LATENT, WIDTH, Pair, d_loss, g_loss, two_optimizers, update

import gan_zero


def batch(rank, index, device):
    values = torch.randn(6, WIDTH + LATENT, generator=torch.Generator().manual_seed(10 * rank + index))
    return values.to(device).split(WIDTH, 1)


def losses(model, real, z):
    return {
        "discriminator": lambda: d_loss(model, real, model.generator(z)),
        "generator": lambda: g_loss(model, model.generator(z)),
    }


def plain_run(members, count, device):
    """One process, on all of the members' samples. Returns the model and the average of its first weight."""
    torch.manual_seed(members[0])
    with torch.device(device):
        model = Pair()
    optimizers, average = two_optimizers(model), model.generator[0].weight.detach().clone()
    for index in range(count):
        real, z = map(torch.cat, zip(*(batch(rank, index, device) for rank in members), strict=True))
        for player, loss in losses(model, real, z).items():
            model.zero_grad()
            loss().backward()
            optimizers[player].step()
        average.lerp_(model.generator[0].weight.detach(), 0.5)
    return model, average


def train_apart(teams, device, folder):
    """Each team is its ranks, a stage and a shard size. They train for different lengths of time."""
    groups = [dist.new_group(members) for members, _, _ in teams]
    number = next(number for number, team in enumerate(teams) if dist.get_rank() in team[0])
    (members, stage, shard_size), count, path = teams[number], 2 + number, folder / str(number)
    options = {"process_group": groups[number], "shard_size": shard_size}
    expected, average = plain_run(members, count, device)
    for index in range(count):
        torch.manual_seed(dist.get_rank() + 100 * index)
        with gan_zero.GANZero.init_sharded(device, **options) if stage == 3 else torch.device(device):
            model = Pair()
        gan_zero.full_state_dict(model) if stage == 3 else None
        zero = gan_zero.GANZero(
            model, two_optimizers(model), stage=stage, deepspeed_config=SMALL, async_save=True, **options
        )
        ema = zero.ema("generator", decay=0.5)
        if index:
            zero.load(path)
        for player, loss in losses(model, *batch(dist.get_rank(), index, device)).items():
            update(zero, player, loss)
        ema.update()
        zero.save(path)
        with ema.applied():
            averaged = model.generator[0].weight.detach().clone()
        gan_zero.memory_report(model)
        zero.close()
    assert_same(averaged, average)
    state = gan_zero.full_state_dict(model)
    assert_same(dict(state), dict(expected.state_dict()) if dist.get_rank() == members[0] else {})
    with gan_zero.gathered(model):
        assert_same(list(model.parameters()), list(expected.parameters()))

    everyone = dist.new_group()  # It would hang if some ranks had advanced torch's count of groups.
    dist.all_reduce(total := torch.ones(1, device=device), group=everyone)
    assert total == dist.get_world_size()
    for group in (everyone, groups[number]):
        dist.destroy_process_group(group)


@pytest.mark.parametrize(
    "teams",
    [
        [([0, 2], 2, None), ([1, 3], 3, None)],
        [([0], 3, None), ([1, 2, 3], 0, None)],
        [([0, 1], 1, None), ([2, 3], 3, 1)],
    ],
    ids=str,
)
@every_device
def test_disjoint_groups_train_save_and_load_at_once(ranks, tmp_path, teams, device):
    ranks.on(device, 4).run(train_apart, teams, device, tmp_path, timeout=120)


def test_a_group_that_the_rank_cannot_use_is_refused(ranks):
    def job():
        model, groups = Pair(), [dist.new_group([0]), dist.new_group([1])]
        dist.destroy_process_group(groups[dist.get_rank()])
        faults = [(groups[1 - dist.get_rank()], "not in the"), (groups[dist.get_rank()], "destroyed"), ([0], "must be")]
        for group, message in faults:
            with pytest.raises((TypeError, ValueError), match=message):
                gan_zero.GANZero(model, two_optimizers(model), process_group=group)

    ranks(2).run(job)
