"""`GANZero.save` and `load` in a loop of one's own, and the memory that they and `full_state_dict` take."""

import warnings
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from resident_memory import extra_bytes
from resume_kit import EXACT, Points, seed
from torch import nn
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from gan_zero import GANZero, full_state_dict, load_weights
from gan_zero.zero.stage3 import gather

MB = 2**20


def build(number, batch_size=2, **options):
    seed(number)
    model = nn.ModuleDict({"first": nn.Linear(3, 5), "second": nn.Sequential(nn.Dropout(), nn.Linear(5, 1))})
    optimizers = {name: torch.optim.Adam(part.parameters(), 0.1, amsgrad=True) for name, part in model.items()}
    loader = StatefulDataLoader(points := Points(noisy=True), batch_size, sampler=StatefulDistributedSampler(points))
    return model, GANZero(model, optimizers, **options), loader


def train(model, zero, loader, first_epoch=0, folder=None):
    for epoch in range(first_epoch, 3):
        loader.sampler.set_epoch(epoch)
        for index, batch in enumerate(loader):
            for name in model:
                with zero.phase(name) as optimizer:
                    zero.backward(model["second"](model["first"](batch)).float().square().mean())
                    optimizer.step()
            if folder:
                zero.save(folder / f"{epoch}-{index}", epoch, loader=loader)
        if folder:
            zero.save(folder / f"{epoch}-end", epoch + 1, loader=loader)
    zero.close()
    return dict(full_state_dict(model)), [optimizer.state_dict()["state"] for optimizer in zero.optimizers.values()]


@pytest.mark.parametrize("options", [{"stage": 1, "precision": "16-mixed"}, {"stage": 3, "async_save": True}], ids=str)
def test_a_loop_resumes_exactly_with_its_loader(ranks, tmp_path, options):
    def check():
        unbroken = train(*build(1, **options), folder=tmp_path)
        for name in ("1-0", "1-2", "1-end"):
            model, zero, loader = build(2, **options)
            resumed = train(model, zero, loader, zero.load(tmp_path / name, loader=loader))
            torch.testing.assert_close(resumed, unbroken, **EXACT, msg=name)

    ranks(2).run(check)


def test_a_loader_that_cannot_resume_is_reported(ranks, tmp_path):
    def check():
        _, zero, loader = build(1)
        with pytest.raises(TypeError, match="StatefulDataLoader"):
            zero.save(tmp_path / "plain", loader=DataLoader(Points()))
        zero.save(tmp_path / "saved", loader=loader)
        _, zero, loader = build(2, batch_size=3)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            zero.load(tmp_path / "saved", loader=loader)
        return [str(warning.message) for warning in caught]

    assert "the loader starts from its first batch" in ranks(2).run(check)[0][0]


def large(layout=torch.contiguous_format, **options):
    """144 MB of weights, 72 MB of buffers, and 144 MB of momentum."""
    model = nn.Sequential(*(nn.Conv2d(512, 512, 3, bias=False) for _ in range(16))).to(memory_format=layout)
    model.register_buffer("table", torch.ones(18 * MB))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    optimizer.state.update({param: {"momentum_buffer": torch.ones_like(param)} for param in model.parameters()})
    return model, GANZero(model, {"only": optimizer}, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"stage": 0, "layout": torch.channels_last}, {"stage": 2}, {"stage": 3, "precision": "bf16-true"}],
    ids=str,
)
def test_saving_and_loading_take_far_less_memory_than_a_shard(fresh_ranks, tmp_path, options):
    def check():
        model, zero = large(**options)
        saving = extra_bytes(lambda: zero.save(tmp_path / "saved"))
        loading = extra_bytes(lambda: zero.load(tmp_path / "saved"))
        if weights := full_state_dict(model):
            saved = {name: value.to(weights[name].dtype) for name, value in load_weights(tmp_path / "saved").items()}
            assert all(torch.equal(saved[name], weights[name]) for name in weights)
        return saving, loading

    for saving, loading in fresh_ranks(2).run(check, timeout=120):
        assert saving < 48 * MB and loading < 64 * MB  # A rank's shard is 180 MB or more.


def test_a_background_save_holds_one_shard(fresh_ranks, tmp_path):
    def check():
        _, zero = large(stage=3, async_save=True)
        return extra_bytes(lambda: (zero.save(tmp_path / "first"), zero.save(tmp_path / "second"), zero.close()))

    for peak in fresh_ranks(2).run(check, timeout=120):
        assert peak < (216 + 32) * MB


def test_full_state_dict_holds_one_whole_tensor_at_a_time(fresh_ranks):
    def check():
        def counting(*args, original=gather.start_gather):
            finish = original(*args)

            def counted():
                tensors = finish()
                gathered.extend(weakref.ref(tensor.untyped_storage()) for tensor in tensors)
                alive.append(sum(reference() is not None for reference in gathered))
                return tensors

            return counted

        gathered, alive = [], []
        model, _zero = large(stage=3)
        dist.barrier()
        with mock.patch.object(gather, "start_gather", counting):
            return extra_bytes(lambda: full_state_dict(model)), alive

    (first, alive), (other, _) = fresh_ranks(2).run(check, timeout=120)
    assert alive == [1] * 16
    assert first < (216 + 48) * MB and other < 48 * MB  # Rank 0 holds the result.
