"""A module's own `state_dict`, `load_state_dict` and hooks decide what `GANZero` saves and loads."""

import shutil

import pytest
import torch
import torch.distributed as dist
from parity import assert_same, train
from plain_torch import Pair, mlp
from saved_runs import check_resume, counting_gathers, resume, save_trained, start, tensors_of
from torch import nn

from gan_zero import CheckpointError, GANZero, full_state_dict, load_weights


class Renaming(Pair):
    """Saves under other names, transposed, and with an entry that is made from the weights."""

    def state_dict(self):
        saved = {key.replace("generator", "G"): value.t() for key, value in super().state_dict().items()}
        return saved | {"size": self.generator[0].weight.detach().norm()}

    def load_state_dict(self, state_dict):
        factor = state_dict.pop("size") / 2
        super().load_state_dict({key.replace("G", "generator"): value.t() for key, value in state_dict.items()})
        with torch.no_grad():
            self.discriminator[0].weight.mul_(factor)


class FreshCritic(Pair):
    def load_state_dict(self, state_dict):
        super().load_state_dict({key: value for key, value in state_dict.items() if "generator" in key}, strict=False)


class Hooked(Pair):
    """Saves a layer in bf16, edits another before it is loaded, and derives a third from what was loaded."""

    def __init__(self):
        def shrink(module, saved, prefix, metadata):
            saved[f"{prefix}bias"] = saved[f"{prefix}bias"].bfloat16()

        def double(module, saved, prefix, *_):
            saved[f"{prefix}weight"].mul_(2)

        def derive(module, keys):
            module[0].bias.data.fill_(module[2].weight.mean().item())

        super().__init__()
        self.generator[0].register_state_dict_post_hook(shrink)
        self.generator[2].register_load_state_dict_pre_hook(double)
        self.discriminator.register_load_state_dict_post_hook(derive)


class Growing(Pair):
    """Has extra state, and a buffer whose size only the checkpoint knows."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(0))

    def get_extra_state(self):
        self.seen = torch.arange(5.0)
        return {"bias": self.generator[0].bias.detach() + 1}

    def set_extra_state(self, state):
        self.generator[0].bias.data.copy_(state["bias"])

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination["seen"] = self.seen

    def _load_from_state_dict(self, state_dict, *args):
        self.seen = torch.empty_like(state_dict["seen"])
        super()._load_from_state_dict(state_dict, *args)


@pytest.mark.parametrize("stages", [(3, 1), (2, 3)], ids=str)
@pytest.mark.parametrize("model", [Renaming, FreshCritic, Hooked, Growing])
def test_it_saves_and_resumes_as_in_plain_torch(ranks, tmp_path, model, stages):
    ranks(2).run(check_resume, tmp_path, stages, model=model)
    assert_same(dict(load_weights(tmp_path / "zero")), dict(torch.load(tmp_path / "plain")[0]))


def test_networks_that_were_given_by_name_save_and_load_themselves(ranks, tmp_path):
    class Teacher(nn.Linear):
        def state_dict(self):
            return {"weight": super().state_dict()["weight"]}

    def networks(seed):
        torch.manual_seed(seed)
        model = nn.ModuleDict({"student": mlp(3, 5), "teacher": Teacher(3, 5).requires_grad_(False)})
        before = tensors_of(model)
        optimizers = {"student": torch.optim.SGD(model["student"].parameters())}
        return model, before, GANZero(dict(model), optimizers, stage=3)

    def check():
        _, saved, zero = networks(0)
        zero.save(tmp_path / "saved")
        model, fresh, zero = networks(1)
        zero.load(tmp_path / "saved")
        assert_same(tensors_of(model), saved | {"teacher.bias": fresh["teacher.bias"]})

    ranks(2).run(check)


def test_a_save_gathers_only_the_weights_that_are_read_even_on_one_rank(ranks, tmp_path):
    class Measured(Pair):
        def state_dict(self):
            saved = {key: value for key, value in super().state_dict().items() if "generator" in key}
            return saved | ({"sum": saved["generator.0.weight"].sum()} if dist.get_rank() == 0 else {})

    def gathers(model):
        run, model = start(3, model)
        train(run, model, count=1)
        with counting_gathers() as count:
            run.save(tmp_path / "saved")
        return count(), list(full_state_dict(model))

    (plain, _), (measured, keys) = ranks(2).run(lambda: (gathers(Pair), gathers(Measured)))[0]
    assert (plain, measured) == (0, 1)
    saved = load_weights(tmp_path / "saved")
    assert list(saved) == keys and saved["sum"] == saved["generator.0.weight"].sum()


def test_ranks_must_load_the_same_contents_from_whatever_paths(ranks, tmp_path):
    def check():
        rank = dist.get_rank()
        run, model = save_trained(tmp_path / "0", 2)
        if rank:
            shutil.copytree(tmp_path / "0", tmp_path / "1")
        assert_same(resume(tmp_path / str(rank), 3), resume(tmp_path / "0", 3), rtol=0, atol=0)
        train(run, model, count=1)
        run.save(tmp_path / "1")
        run, model = start(2)
        before = tensors_of(model)
        with pytest.raises(CheckpointError, match="The ranks would load different checkpoints"):
            run.load(tmp_path / str(rank))
        assert_same(tensors_of(model), before, rtol=0, atol=0)

    ranks(2).run(check)


def test_loading_code_that_cannot_be_honoured_is_refused_on_every_rank(ranks, tmp_path):
    class Assigning(Pair):
        def load_state_dict(self, state_dict):
            super().load_state_dict(state_dict, assign=True)

    class ByRank(Pair):
        def load_state_dict(self, state_dict):
            super().load_state_dict({key: value + dist.get_rank() for key, value in state_dict.items()})

    class Failing(Pair):
        def load_state_dict(self, state_dict):
            assert dist.get_rank() == 0, "no such layer"
            super().load_state_dict({key: value + self.generator[0].weight.sum() for key, value in state_dict.items()})

    def check():
        save_trained(tmp_path / "saved", 1)
        for model, message in {Assigning: "assign=True", ByRank: "same edits", Failing: "no such layer"}.items():
            with pytest.raises(Exception, match=message):
                resume(tmp_path / "saved", 3, model=model)

    ranks(2).run(check)
