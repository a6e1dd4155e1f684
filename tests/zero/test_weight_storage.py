"""The memory behind a weight: what savers see of it, who follows it, and who is refused it."""

import contextlib
import copy
import io

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from parity import assert_same, assert_same_weights, build, check, every_device, every_stage, shard, train
from plain_torch import LATENT, WIDTH, Pair, Plain, alternate, mlp, two_optimizers
from stage3_meters import sizes
from torch import nn

import gan_zero

# Then stage 3 holds no weight for its next use, and any that is whole has leaked.
NOTHING_AHEAD = sizes(prefetch_bucket_size=0, max_reuse_distance=0)


class Published(nn.Sequential, pytest.importorskip("huggingface_hub").PyTorchModelHubMixin):
    pass


def published():
    return Pair(Published(*mlp(LATENT, 13, 11, WIDTH)))


def assert_own_storages(tensors):
    tensors = list(tensors)
    assert [each.untyped_storage().nbytes() for each in tensors] == [each.nbytes for each in tensors]


@every_device
@every_stage
@pytest.mark.parametrize("size", [1, 2])
def test_savers_write_each_weight_and_nothing_else(ranks, size, stage, device, tmp_path):
    def job():
        folder = tmp_path / str(dist.get_rank())
        plain_model, optimizers = build(published, device=device)
        train(Plain(plain_model, optimizers), plain_model, count=2, device=device)
        zero, model = shard(stage, published, device=device)
        ema = zero.ema("generator", decay=0.0)
        train(zero, model, count=2, device=device)
        ema.update()

        def save_and_compare():
            expected = dict(plain_model.generator.state_dict())
            model.generator.save_pretrained(folder)
            assert_same(safetensors.torch.load_file(folder / "model.safetensors"), expected)
            safetensors.torch.save_model(model.generator, folder / "weights")
            assert_same(safetensors.torch.load_file(folder / "weights"), expected)
            torch.save(model.generator.state_dict(), file := io.BytesIO())
            file.seek(0)
            assert_own_storages(torch.load(file).values())

        save_and_compare()
        for block in (gan_zero.gathered(model.generator), ema.applied()):
            with block:
                assert_own_storages(model.generator.parameters())
                save_and_compare()
        zero.close()
        save_and_compare()

    ranks.on(device, size).run(job)


@pytest.mark.parametrize("size", [1, 2])
def test_weights_that_stage_3_keeps_whole_have_their_own_storages(ranks, size):
    def job():
        zero, model = shard(3, keep_whole=["generator"])
        train(zero, model, count=1)
        assert_own_storages(model.generator.parameters())

    ranks(size).run(job)


def referenced():
    pair = Pair()
    pair.live = [*pair.generator.state_dict().values(), pair.discriminator[0].weight.data[1]]
    return pair


@every_device
@every_stage
@pytest.mark.parametrize("size", [1, 2])
def test_references_from_before_sharding_follow_the_weights_and_edit_them(ranks, size, stage, device):
    def on_device():
        with torch.device(device):
            return referenced()

    def loop(run, model, index, real, z):
        alternate(run, model, index, real, z)
        seen = copy.deepcopy(model.live)
        for tensor in model.live:
            tensor.mul_(0.9)
        if index == 2:
            model.live.clear()
        return seen

    ranks.on(device, size).run(check, stage, loop, on_device, device=device)


@pytest.mark.parametrize("stage", [2, 3])
def test_one_rank_alone_may_hold_references_and_they_cost_nothing_once_dropped(ranks, stage):
    def model():
        pair = referenced()
        if dist.get_rank():
            pair.live.clear()
        return pair

    def job():
        (plain_model, optimizers), (zero, sharded), (other_zero, other) = (
            build(model),
            shard(stage, model, deepspeed_config=NOTHING_AHEAD),
            shard(stage, deepspeed_config=NOTHING_AHEAD),
        )
        train(Plain(plain_model, optimizers), plain_model, count=2)
        train(zero, sharded, count=2)
        assert_same(sharded.live, plain_model.live)
        sharded.live.clear()
        train(zero, sharded, count=1)
        train(other_zero, other, count=1)
        assert gan_zero.memory_report(sharded).bytes(kind="weights") == gan_zero.memory_report(other).bytes(
            kind="weights"
        )

    ranks(2).run(job)


def strided_and_referenced():
    """A transposed weight, a bias with gaps, and two frozen weights that are the columns of one tensor."""
    pair = Pair(teacher=mlp(WIDTH, WIDTH, WIDTH))
    first, both = pair.generator[0], torch.randn(WIDTH, 2 * WIDTH) / 3
    first.weight.data, first.bias.data = first.weight.data.T.contiguous().T, first.bias.data.repeat(2)[::2]
    for layer, columns in zip(pair.teacher[::2], both.chunk(2, dim=1), strict=True):
        layer.weight = nn.Parameter(columns, requires_grad=False)
    pair.live = [both, first.weight.detach(), first.bias.detach(), pair.generator[2].weight.data.T[::2]]
    return pair


def read_and_edit(run, model, index, real, z):
    alternate(run, model, index, model.teacher(real).detach(), z)
    seen = copy.deepcopy(model.live)
    for tensor in model.live:
        tensor.mul_(0.9)
    return seen


@every_stage
@pytest.mark.parametrize("size", [1, 2])
def test_references_in_another_memory_format_follow_the_weights_through_a_checkpoint(ranks, size, stage, tmp_path):
    def loop(run, model, index, real, z):
        if index == 1 and not isinstance(run, Plain):
            run.save(tmp_path / "saved")
            model.live[0].zero_(), model.live[1].zero_()
            run.load(tmp_path / "saved")
        if index == 3:
            model.live.clear()
        return read_and_edit(run, model, index, real, z)

    ranks(size).run(check, stage, loop, strided_and_referenced)


@pytest.mark.parametrize(("size", "stages"), [(2, (3, 3, 2, 3, 0)), (1, (3, 3, 1))])
def test_references_follow_into_the_next_engines(ranks, size, stages):
    def job():
        (plain_model, _), (model, _) = build(strided_and_referenced), build(strided_and_referenced)
        for stage in stages:
            plain = Plain(plain_model, two_optimizers(plain_model))
            zero = gan_zero.GANZero(model, two_optimizers(model), stage=stage, keep_whole=["discriminator"])
            for each in (plain_model, model):
                each.live += [each.discriminator[0].weight.detach(), each.generator[4].weight.detach()]
            assert_same(train(zero, model, read_and_edit, 2), train(plain, plain_model, read_and_edit, 2))
            zero.close()
        assert_same_weights(model, plain_model)

    ranks(size).run(job)


def test_references_follow_from_inside_and_after_the_blocks_that_build_into_shards(ranks):
    def model(block=contextlib.nullcontext):
        networks, live = {}, []
        for name, widths in {"generator": (LATENT, 7, WIDTH), "discriminator": (WIDTH, 7, 1), "teacher": ()}.items():
            with block():
                networks[name] = mlp(*widths)
                live += [layer.weight.detach() for layer in networks[name][:1]]
            live += [layer.bias.detach() for layer in networks[name][:1]]
        return Pair(**networks, live=live)

    def job():
        plain_model, optimizers = build(model)
        zero, sharded = shard(3, lambda: model(lambda: gan_zero.GANZero.init_sharded("cpu")))
        expected = train(Plain(plain_model, optimizers), plain_model, read_and_edit, 2)
        assert_same(train(zero, sharded, read_and_edit, 2), expected)

    ranks(2).run(job)


def test_references_from_inside_gathered_follow_and_cost_nothing_once_dropped(ranks):
    def loop(run, model, index, real, z):
        if index in (0, 2):
            with gan_zero.gathered(model):
                model.live = list(model.state_dict().values()) if dist.get_rank() == 0 else []
        if index == 2:
            model.live.clear()
            model.discriminator(real)
            if not isinstance(run, Plain):
                report = gan_zero.memory_report(model)
                assert report.bytes(kind="weights")[0] < sum(p.nbytes for p in model.parameters())
        alternate(run, model, index, real, z)
        return copy.deepcopy(model.live)

    ranks(2).run(check, 3, loop, count=3, deepspeed_config=NOTHING_AHEAD)


class Remembering(nn.Linear):
    def forward(self, x):
        self.view = self.weight.detach().t()
        return super().forward(x)


def test_a_view_that_a_forward_leaves_behind_is_refused_after_a_step_and_the_fix_works(ranks):
    def model():
        return Pair(Remembering(LATENT, WIDTH))

    def loop(run, model, index, real, z):
        alternate(run, model, index, real, z)
        return model.generator.view.clone()

    def job():
        with pytest.raises(RuntimeError, match=r"view of generator\.weight from an earlier forward.*`keep_whole`"):
            train(*shard(3, model), loop, count=1)
        check(3, loop, model, count=2, keep_whole=["generator"])

    ranks(2).run(job)


def scripted(weight):
    return torch.jit.CompilationUnit("def f(w):\n    return (w.t() @ w).tanh().sum()\n").f(weight)


PAST_PYTHON = {
    "grad": lambda weight: torch.func.grad(lambda w: w.sin().sum())(weight),
    "vmap": lambda weight: torch.vmap(torch.sin)(weight),
    "dlpack": lambda weight: torch.from_dlpack(torch.utils.dlpack.to_dlpack(weight)).clone(),  # A raw address.
    **({"script": scripted} if hasattr(torch.jit, "script") else {}),
}


def test_code_that_reads_a_released_weight_past_python_is_refused_and_the_fix_works(ranks):
    def job():
        plain_model, (_zero, model) = build()[0], shard(3)
        for use in PAST_PYTHON.values():
            with pytest.raises(RuntimeError, match=r"generator\.2\.weight is an input .* Pass `p\.detach\(\)`"):
                use(model.generator[2].weight)
            assert_same(use(model.generator[2].weight.detach()), use(plain_model.generator[2].weight.detach()))

    ranks(2).run(job)


def copy_in(param, values):
    param.data.copy_(values)


def assign(param, values):
    param.data = values


@every_stage
@pytest.mark.parametrize("put", [copy_in, assign])
def test_ranks_may_edit_weights_differently_and_undo_that(ranks, stage, put):
    def loop(run, model, index, real, z):
        alternate(run, model, index, real, z)
        live = [param.detach().clone() for param in model.generator.parameters()]
        for param, values in zip(model.generator.parameters(), live, strict=True):
            put(param, values + 0.1 * dist.get_rank())
        sample = model.generator(z).detach()
        for param, values in zip(model.generator.parameters(), live, strict=True):
            put(param, values)
        return sample

    ranks(2).run(check, stage, loop)
