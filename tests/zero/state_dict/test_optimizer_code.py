"""An optimizer's own `state_dict`, `load_state_dict` and hooks decide what is saved, exported and resumed."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from parity import assert_same, both, build, check, shard, train
from plain_torch import Plain, adam, alternate, sgd
from saved_runs import check_resume, counting_gathers, resume, save_trained, start, tensors_of
from torch.nn.utils import prune
from torch.utils._pytree import tree_leaves_with_path

from gan_zero import CheckpointError, CollectiveError, GANZero
from gan_zero.checkpoint import Reader, Writer, to_lightning


class Warming(torch.optim.Adam):
    def __init__(self, parameters):
        super().__init__(parameters, eps=1e-3)
        self.updates = 0

    def step(self, closure=None):
        self.updates += 1
        self.param_groups[0]["lr"] = 1e-2 * self.updates
        return super().step(closure)

    def state_dict(self):
        return super().state_dict() | {"updates": self.updates}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.updates = state_dict["updates"]


class Nested(Warming):
    """Not even a dict."""

    def state_dict(self):
        return [copy.deepcopy(super().state_dict()), "version 2"]

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict[0])


class Counting(torch.optim.SGD):
    """Keeps a counter in `state`, beside the parameters."""

    def __init__(self, parameters):
        super().__init__(parameters, momentum=0.9)

    def step(self, closure=None):
        self.state["count"] = self.state.get("count", 0) + 1
        self.param_groups[0]["lr"] = 0.05 * self.state["count"]
        return super().step(closure)


class Normalized(torch.optim.SGD):
    """Needs whole tensors to save, keeps one that it has loaded, and calls `state_dict` while it loads."""

    def __init__(self, parameters):
        super().__init__(parameters, 0.05, momentum=0.9)

    def state_dict(self):
        saved = super().state_dict()
        moments = [each["momentum_buffer"] for each in saved["state"].values()]
        return {"norms": [each.norm() for each in moments], "directions": [each / each.norm() for each in moments]}

    def load_state_dict(self, state_dict):
        assert self.state_dict() == {"norms": [], "directions": []}
        for param, norm, direction in zip(self.param_groups[0]["params"], *state_dict.values(), strict=True):
            self.state[param]["momentum_buffer"] = norm * direction


def hooked(parameters):
    """Saves one moment in bf16, and scales both once they are loaded."""

    def shrink(optimizer, saved):
        state = {key: each | {"exp_avg": each["exp_avg"].bfloat16()} for key, each in saved["state"].items()}
        return saved | {"state": state, "rate": 0.03}

    def set_rate(optimizer, saved):
        saved["param_groups"] = [group | {"lr": saved["rate"]} for group in saved["param_groups"]]

    def scale(optimizer):
        for each in optimizer.state.values():
            each["exp_avg_sq"].mul_(0.5)
            each["exp_avg"].mul_(0.7)

    optimizer = adam(parameters)
    optimizer.register_state_dict_post_hook(shrink)
    optimizer.register_load_state_dict_pre_hook(set_rate)
    optimizer.register_load_state_dict_post_hook(scale)
    return optimizer


def patched(parameters):
    optimizer = sgd(parameters)
    save, load = optimizer.state_dict, optimizer.load_state_dict
    optimizer.state_dict, optimizer.load_state_dict = lambda: {"inner": save()}, lambda saved: load(saved["inner"])
    return optimizer


@pytest.mark.parametrize(
    ("make", "stages"),
    [
        (Warming, (0, 2)),
        (Warming, (3, 0)),
        (Nested, (2, 3)),
        (Counting, (1, 3)),
        (Normalized, (2, 1)),
        (hooked, (3, 2)),
        (patched, (1, 2)),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_it_resumes_and_exports_as_in_plain_torch(ranks, tmp_path, make, stages):
    ranks(2).run(check_resume, tmp_path, stages, optimizers=both(make))
    exported = tree_leaves_with_path(to_lightning(Reader(tmp_path / "zero"))["optimizer_states"])
    plain = tree_leaves_with_path(torch.load(tmp_path / "plain")[1:])
    for found, expected in zip(sorted(exported, key=str), sorted(plain, key=str), strict=True):
        assert found[0] == expected[0]
        if isinstance(expected[1], torch.Tensor):
            assert_same(found[1], expected[1])
        else:
            assert found[1] == expected[1]


@pytest.mark.gpu
def test_loading_code_finds_the_state_on_the_parameters_device(ranks, tmp_path):
    def decaying(parameters):
        def decay(optimizer):
            for param, state in optimizer.state.items():
                state["exp_avg"].add_(param.detach(), alpha=0.1)

        (optimizer := hooked(parameters)).register_load_state_dict_post_hook(decay)
        return optimizer

    ranks.on("cuda", 2).run(check_resume, tmp_path, (2, 3), optimizers=both(decaying), device="cuda")


def test_a_save_gathers_only_what_the_code_needs_whole(ranks, tmp_path):
    def gathers(make):
        run, model = start(3, optimizers=both(make))
        train(run, model, count=1)
        with counting_gathers() as count:
            run.save(tmp_path / "saved")
        return count()

    counts = ranks(2).run(lambda: [gathers(make) for make in (adam, Nested, hooked, Normalized)])[0]
    assert counts[:3] == [0, 0, 0] and counts[3] > 0


def test_a_checkpoint_from_before_state_dict_was_called_loads_without_the_override(ranks, tmp_path):
    def without_loose(self, path, snapshot, *, save=Writer.save, **options):
        for player in snapshot.state["players"].values():
            del player["loose"]
        save(self, path, snapshot, **options)

    class Adam(torch.optim.Adam):
        def state_dict(self):
            return super().state_dict() | {"more": 1}

        def load_state_dict(self, state_dict):
            assert state_dict["more"]

    def check():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Writer, "save", without_loose)
            save_trained(tmp_path / "old", 2, optimizers=both(adam))
        save_trained(tmp_path / "plain", None, optimizers=both(adam))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            found = resume(tmp_path / "old", 1, optimizers=both(Adam))
        assert_same(found, resume(tmp_path / "plain", None, optimizers=both(adam)))
        return " ".join(str(warning.message) for warning in caught)

    assert "without a call of `load_state_dict`" in ranks(2).run(check)[0]


def test_a_load_state_dict_may_add_the_groups_that_were_saved(ranks, tmp_path):
    def growing(model, grown):
        def grow(optimizer, saved):
            optimizer.add_param_group({"params": model.generator[0].parameters()})

        optimizer = adam(model.generator[2:].parameters())
        grow(optimizer, None) if grown else optimizer.register_load_state_dict_pre_hook(grow)
        return {"generator": optimizer, "discriminator": sgd(model.discriminator.parameters())}

    later = {"optimizers": lambda model: growing(model, False)}
    ranks(2).run(check_resume, tmp_path, (2, 3), later, optimizers=lambda model: growing(model, True))


def test_a_renamed_parameter_goes_by_position_and_another_one_is_refused(ranks, tmp_path):
    def pruned(model):
        def rename(module, saved, prefix, *_):
            saved[f"{prefix}weight_orig"] = saved.pop(f"{prefix}weight")
            saved[f"{prefix}weight_mask"] = module.weight_mask

        optimizers = both(adam)(model)
        prune.l1_unstructured(model.generator[0], "weight", 0.3).register_load_state_dict_pre_hook(rename)
        return optimizers

    def only(layer):
        return lambda model: both(adam)(model) | {"generator": adam(model.generator[layer].parameters())}

    def check():
        check_resume(tmp_path, (3, 2), {"optimizers": pruned}, optimizers=both(adam))
        save_trained(tmp_path / "first", 2, optimizers=only(0))
        with pytest.raises(CheckpointError, match=r'parameters of "generator" differ in .*generator\.2\.weight'):
            resume(tmp_path / "first", 2, optimizers=only(2))

    ranks(2).run(check)


def test_parameters_in_another_order_go_by_name(ranks, tmp_path):
    def backwards(make):
        return both(lambda parameters: make(list(parameters)[::-1]))

    def check():
        save_trained(tmp_path / "zero", 2, optimizers=both(adam))
        save_trained(tmp_path / "plain", None, optimizers=both(adam))
        expected = resume(tmp_path / "plain", None, optimizers=both(adam))
        assert_same(resume(tmp_path / "zero", 1, optimizers=backwards(adam)), expected)
        save_trained(tmp_path / "own", 2, optimizers=both(Warming))
        with pytest.raises(CheckpointError, match="in another order"):
            resume(tmp_path / "own", 2, optimizers=backwards(Warming))

    ranks(2).run(check)


def whole_state(model):
    matrices = [param for param in model.discriminator.parameters() if param.ndim == 2]
    return {
        "generator": torch.optim.Adafactor(model.generator.parameters(), 0.05),
        "discriminator": torch.optim.Muon(matrices, 0.02),
    }


@pytest.mark.parametrize(("before", "after"), [((2, 3), (1, 1)), ((1, 0), (2, 2))], ids=str)
def test_whole_state_moves_between_stages_and_numbers_of_ranks(ranks, tmp_path, before, after):
    def steps(run, model, count):
        """The gradients are given, as Muon's bf16 would magnify any rounding in them."""
        for _ in range(count):
            for name, network in model.named_children():
                with run.phase(name) as optimizer:
                    run.backward(sum((param * torch.randn(param.shape)).sum() for param in network.parameters()))
                    optimizer.step()

    def first(stage):
        run, model = start(stage, optimizers=whole_state)
        steps(run, model, 2)
        run.save(tmp_path / str(stage))

    def second(stage, saved):
        run, model = start(stage, optimizers=whole_state)
        run.load(tmp_path / str(saved))
        torch.manual_seed(1)
        steps(run, model, 2)
        return tensors_of(model)

    ranks(before[0]).run(lambda: (first(None), first(before[1])))
    for found, expected in ranks(after[0]).run(lambda: (second(after[1], before[1]), second(None, None))):
        assert_same(found, expected)


def resetting(parameters):
    def reset(optimizer):
        for each in optimizer.state.values():
            each["exp_avg"] = each["exp_avg"] / each["exp_avg"].norm()
            each["exp_avg_sq"].mul_(2)
            each["step"].zero_()

    optimizer = adam(parameters)
    optimizer.register_state_dict_pre_hook(reset)
    return optimizer


@pytest.mark.parametrize("stage", [2, 3])
def test_training_goes_on_from_the_state_that_saving_code_leaves(ranks, tmp_path, stage):
    def loop(run, model, index, real, z):
        alternate(run, model, index, real, z)
        if index == 1 and not isinstance(run, Plain):
            run.save(tmp_path / "saved")
        elif index in (1, 3):
            for optimizer in run.optimizers.values():
                optimizer.state_dict()

    ranks(2).run(check, stage, loop, optimizers=both(resetting))


def states_at_two_times():
    model, optimizers = build()
    states = []
    for _ in range(2):
        train(Plain(model, optimizers), model, count=1)
        states.append(copy.deepcopy(optimizers["generator"].state_dict()))
    return states


@pytest.mark.parametrize("then", ["step", "save"])
def test_ranks_that_load_different_states_are_refused(ranks, tmp_path, then):
    def job():
        states, (zero, model) = states_at_two_times(), shard(2)
        zero.optimizers["generator"].load_state_dict(states[dist.get_rank()])
        with pytest.raises(Exception, match='different states into the optimizer of "generator"'):
            train(zero, model, count=1) if then == "step" else zero.save(tmp_path / "mixed")
        assert not (tmp_path / "mixed").exists()

    ranks(2).run(job)


def test_ranks_may_take_turns_at_loading_the_same_state(ranks):
    def loop(run, model, index, real, z):
        state = states_at_two_times()[0] if index == 1 else None
        for rank in range(2) if state else ():
            if rank == dist.get_rank():
                run.optimizers["generator"].load_state_dict(state)
            dist.barrier()
        alternate(run, model, index, real, z)

    ranks(2).run(check, 2, loop)


@pytest.mark.parametrize("loaders", [(0, 1), (0,)])
def test_ranks_that_start_from_different_states_are_refused(ranks, loaders):
    def job():
        states, (model, optimizers) = states_at_two_times(), build()
        if dist.get_rank() in loaders:
            optimizers["generator"].load_state_dict(states[dist.get_rank()])
        with pytest.raises(CollectiveError, match=r"optimizer state for generator\.0\.weight"):
            GANZero(model, optimizers)

    ranks(2).run(job)
