"""An edit of an optimizer's state takes effect as in torch, or is refused."""

import copy
import weakref

import pytest
import torch
import torch.distributed as dist
from parity import both, check, every_device, shard, train
from plain_torch import adam, alternate

import gan_zero

# Each takes a parameter's entries, and a number that is the rank or the same on all ranks.
EDITS = {
    "rows": lambda state, n: state["exp_avg"].index_fill_(0, torch.tensor([n], device=state["exp_avg"].device), 0),
    "a view": lambda state, n: state["exp_avg"][n].zero_(),
    "a factor": lambda state, n: state["exp_avg"].mul_(0.5 + n),
    "a mask": lambda state, n: state["exp_avg"].mul_(torch.arange(5, device=state["exp_avg"].device) > n),
    "on some ranks": lambda state, n: n and state["exp_avg"].zero_(),
    "a result": lambda state, n: state.update(exp_avg=state["exp_avg"] * n + state["exp_avg_sq"]),
    "a new tensor": lambda state, n: state.update(exp_avg=torch.full((13, 5), 0.1 * n, device=state["exp_avg"].device)),
    "cleared": lambda state, n: n and state.clear(),
}


@pytest.mark.parametrize(("stage", "then"), [(1, "step"), (2, "save"), (3, "step")])
def test_edits_of_moments_that_differ_by_rank_are_refused(ranks, tmp_path, stage, then):
    def job():
        for edit in EDITS.values():
            zero, model = shard(stage)
            train(zero, model, count=1)
            edit(zero.optimizers["generator"].state[model.generator[0].weight], dist.get_rank())
            with pytest.raises(gan_zero.CollectiveError, match=r"`exp_avg` of generator\.0\.weight|\d+ moments"):
                train(zero, model, count=1) if then == "step" else zero.save(tmp_path / "saved")

    ranks(2).run(job)


@every_device
def test_the_same_edits_on_every_rank_equal_plain_torch(ranks, device):
    def loop(run, model, index, real, z):
        alternate(run, model, index, real, z)
        state = run.optimizers["generator"].state[model.generator[0].weight]
        if dist.get_rank() == 0:
            (2 * state["exp_avg"]).abs_()  # That is no edit.
        if index < len(EDITS):
            list(EDITS.values())[index](state, 1)

    ranks.on(device, 2).run(check, 2, loop, count=len(EDITS) + 1, device=device)


THROUGH_STATE_DICT = [
    lambda entries: entries["exp_avg"].data.zero_(),
    lambda entries: entries["step"].fill_(7),
    lambda entries: entries.update(exp_avg=2 * entries["exp_avg"]),
    lambda entries: entries.clear(),
]


@pytest.mark.parametrize("then", ["step", "save"])
def test_an_edit_through_the_state_dict_is_refused(ranks, tmp_path, then):
    def job():
        for edit in THROUGH_STATE_DICT:
            zero, model = shard(2)
            train(zero, model, count=1)
            edit(zero.optimizers["generator"].state_dict()["state"][0])
            with pytest.raises(RuntimeError, match=r"Pass the edited dict to `optimizer\.load_state_dict`"):
                train(zero, model, count=1) if then == "step" else zero.save(tmp_path / "saved")

    ranks(2).run(job)


def test_a_state_dict_may_be_edited_and_loaded_or_copied_and_edited(ranks):
    def loop(run, model, index, real, z):
        alternate(run, model, index, real, z)
        if index < len(THROUGH_STATE_DICT):
            saved = run.optimizers["generator"].state_dict()
            THROUGH_STATE_DICT[index](saved["state"][0])
            run.optimizers["generator"].load_state_dict(saved)
        saved = run.optimizers["discriminator"].state_dict()
        saved["state"][0]["exp_avg"] = saved["state"][0]["exp_avg"].clone()
        copy.deepcopy(saved)["state"][0]["exp_avg"].zero_()

    ranks(2).run(check, 2, loop, optimizers=both(adam))


def test_a_state_dict_is_freed_by_the_next_backward_of_any_player(ranks):
    def job():
        zero, model = shard(2)
        train(zero, model, count=1)
        moment = weakref.ref(zero.optimizers["generator"].state_dict()["state"][0]["exp_avg"])
        zero.backward(model.discriminator(torch.ones(9)).sum())
        assert moment() is None

    ranks(2).run(job)
