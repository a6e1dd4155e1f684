"""`from_pretrained` inside `init_sharded` and `configure_model` loads into shards."""

import contextlib
import copy
import io
import os
import sys
import threading
from unittest import mock

import diffusers
import pytest
import pytorch_lightning as pl
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from hf_models import llama, loss_of, unet, whole_parameters
from resident_memory import extra_bytes
from torch import nn

import gan_zero
from gan_zero import GANZero
from gan_zero.zero.stage3.weights import coordinator_of

pytestmark = pytest.mark.slow

UNet, Llama = diffusers.UNet2DConditionModel, transformers.LlamaForCausalLM
WIDTH = 1024
LAYER_BYTES = 4 * WIDTH**2


def assert_loaded(sharded, plain):
    assert not whole_parameters(sharded)
    assert all(type(module._parameters) is dict for module in sharded.modules())
    assert [name for name, _ in sharded.named_parameters()] == [name for name, _ in plain.named_parameters()]
    for (name, ours), theirs in zip(sharded.state_dict().items(), plain.state_dict().values(), strict=True):
        assert ours.dtype == theirs.dtype and torch.equal(ours.cpu(), theirs), name


def test_models_of_several_blocks_are_converted_after_them_and_train_together(two_ranks, tmp_path):
    unet().save_pretrained(tmp_path / "unet")
    llama().save_pretrained(tmp_path / "llama")

    def load(building):
        with building():
            teacher = UNet.from_pretrained(tmp_path / "unet").requires_grad_(False)
        with building():
            student = Llama.from_pretrained(tmp_path / "llama")
        loss_of(student, 0)
        teacher.half().float()
        torch.manual_seed(0)
        student.resize_token_embeddings(20, mean_resizing=False)
        assert torch.isfinite(loss_of(student, 0))
        return teacher, student, torch.optim.SGD(student.parameters(), 0.1)

    def job():
        plain_teacher, plain_student, plain_optimizer = load(contextlib.nullcontext)
        (loss_of(plain_student, 0) * loss_of(plain_teacher, 0)).backward()
        plain_optimizer.step()
        teacher, student, optimizer = load(lambda: GANZero.init_sharded("cpu"))
        assert_loaded(teacher, plain_teacher)
        zero = GANZero({"teacher": teacher, "student": student}, {"student": optimizer}, stage=3)
        zero.backward(loss_of(student, 0) * loss_of(teacher, 0))
        optimizer.step()
        torch.testing.assert_close(student.state_dict(), plain_student.state_dict())
        with pytest.raises(RuntimeError, match="Convert the model before you pass it to `GANZero`"):
            teacher.half()
        GANZero({"other": (other := nn.Linear(4, 4))}, {}, stage=3)
        with pytest.raises(ValueError, match="each by another `GANZero`"):
            GANZero({"teacher": teacher, "other": other}, {}, stage=3)

    two_ranks.run(job)


def test_both_libraries_load_what_they_load_without_sharding(two_ranks, tmp_path):
    for name, model in {"unet": unet(), "llama": llama()}.items():
        model.save_pretrained(tmp_path / name)
        model.save_pretrained(tmp_path / f"{name}-files", max_shard_size="20KB" if name == "unet" else "4KB")
    unet().save_pretrained(tmp_path / "unet-pickle", safe_serialization=False)

    def job():
        for cls, folder, options in [
            (UNet, "unet", {}),
            (UNet, "unet-files", {"torch_dtype": torch.bfloat16}),
            (UNet, "unet-pickle", {"low_cpu_mem_usage": False}),
            (transformers.AutoModelForCausalLM, "llama", {}),
            (Llama, "llama-files", {"dtype": torch.bfloat16}),
        ]:
            plain = cls.from_pretrained(tmp_path / folder, **options)
            with GANZero.init_sharded("cpu"):
                loaded = cls.from_pretrained(tmp_path / folder, **options)
                twin = copy.deepcopy(loaded) if folder == "llama" else loaded
            assert_loaded(loaded, plain)
            assert_loaded(twin, plain)
            if not options:
                assert torch.equal(loss_of(twin, 0), loss_of(plain, 0))
        assert "HF_DEACTIVATE_ASYNC_LOAD" not in os.environ

    two_ranks.run(job, timeout=240)


def test_missing_weights_are_initialised_as_on_rank_0_in_whatever_order_a_rank_meets_them(two_ranks, tmp_path):
    llama(layers=1).save_pretrained(tmp_path)

    def job():
        class Ordered(set):
            """The loader walks a set of names, whose order differs between processes."""

            def __sub__(self, other):
                return sorted(set(self) - other, reverse=dist.get_rank() == 1)

        class Deeper(Llama):
            def _move_missing_keys_from_meta_to_device(self, missing, *args):
                super()._move_missing_keys_from_meta_to_device(Ordered(missing), *args)

        torch.manual_seed(0)
        plain = Deeper.from_pretrained(tmp_path, num_hidden_layers=3)
        torch.manual_seed(dist.get_rank())
        with GANZero.init_sharded("cpu"):
            loaded = Deeper.from_pretrained(tmp_path, num_hidden_layers=3)
        assert_loaded(loaded, plain)
        assert torch.equal(loss_of(loaded, 0), loss_of(plain, 0))

    two_ranks.run(job, timeout=240)


def test_a_pipeline_loads_its_components_in_one_order_and_frees_those_that_are_dropped(two_ranks, tmp_path):
    small = {"block_out_channels": (8,), "norm_num_groups": 4, "layers_per_block": 1}
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    saved = diffusers.LDMPipeline(
        diffusers.VQModel(**small), diffusers.UNet2DModel(**small, **blocks), diffusers.DDIMScheduler()
    )
    saved.save_pretrained(tmp_path)

    def job():
        extract = diffusers.ConfigMixin.extract_init_dict.__func__

        def in_own_order(cls, *args, **kwargs):
            arguments, *others = extract(cls, *args, **kwargs)
            return dict(sorted(arguments.items(), reverse=dist.get_rank() == 1)), *others

        with (
            mock.patch.object(diffusers.ConfigMixin, "extract_init_dict", classmethod(in_own_order)),
            GANZero.init_sharded("cpu"),
        ):
            kept = diffusers.DiffusionPipeline.from_pretrained(tmp_path).unet
        assert_loaded(kept, diffusers.UNet2DModel.from_pretrained(tmp_path / "unet"))
        holding = [shard for shard in coordinator_of(kept).shards if shard.partition.tensor.numel()]
        assert len(holding) == len(list(kept.parameters()))

    two_ranks.run(job, timeout=240)


def test_configure_model_loads_into_shards(two_ranks, tmp_path):
    unet().save_pretrained(tmp_path / "unet")
    llama().save_pretrained(tmp_path / "llama")

    def job():
        class Module(pl.LightningModule):
            def configure_model(self):
                self.unet, self.llama = (
                    UNet.from_pretrained(tmp_path / "unet"),
                    Llama.from_pretrained(tmp_path / "llama"),
                )
                assert not whole_parameters(self)

            def predict_step(self, batch):
                return [loss_of(self.unet, 0), loss_of(self.llama, 0)]

        options = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu", "devices": 2}
        trainer = pl.Trainer(strategy=gan_zero.GANZeroStrategy(stage=3), **options)
        return trainer.predict(Module(), [0])[0]

    expected = [loss_of(unet().eval(), 0), loss_of(llama().eval(), 0)]
    for losses in two_ranks.run(job, timeout=240):
        torch.testing.assert_close(losses, expected)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """For each library, a model of some 50 equal layers, in one file and in several."""
    folder = tmp_path_factory.mktemp("large")
    with torch.device("meta"):
        prior = diffusers.PriorTransformer(8, WIDTH // 8, 4, embedding_dim=8, num_embeddings=2, time_embed_dim=8)
        models = [prior, llama(WIDTH, 7)]
    for model in models:
        model.to_empty(device="cpu")
        getattr(model, "tie_weights", lambda: None)()
        for param in model.parameters():
            nn.init.ones_(param)
        model.save_pretrained(folder / type(model).__name__ / "one")
        model.save_pretrained(folder / type(model).__name__ / "several", max_shard_size="60MB")
    unet().save_pretrained(folder / "unet")
    llama().save_pretrained(folder / "llama")
    return folder


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_rank_peaks_near_its_share_with_the_mapped_files_counted(two_ranks, large):
    def job():
        with GANZero.init_sharded("cpu"):  # The imports and the first collective take memory too.
            UNet.from_pretrained(large / "unet"), Llama.from_pretrained(large / "llama", dtype=torch.bfloat16)
        found = {}
        for cls in (diffusers.PriorTransformer, Llama):
            for files, options in [("one", {}), ("several", {"dtype": torch.bfloat16})]:
                models = []

                def load(cls=cls, files=files, options=options, models=models):
                    with GANZero.init_sharded("cpu"):
                        models.append(cls.from_pretrained(large / cls.__name__ / files, **options))

                peak, params = extra_bytes(load), list(models[0].parameters())
                share, largest = sum(param.nbytes for param in params) / 2, max(4 * param.numel() for param in params)
                found[cls.__name__, files] = peak, share, largest
        return found

    for found in two_ranks.run(job, timeout=280):
        for peak, share, largest in found.values():
            assert 0.9 * share < peak < share + 2 * largest + 2 * LAYER_BYTES, found


@pytest.mark.gpu
def test_the_device_never_holds_more_than_the_share_and_two_tensors(ranks, large):
    def job():
        device = torch.device("cuda", torch.cuda.current_device())
        # On CUDA, transformers would download kernels.
        for cls, options in [(diffusers.PriorTransformer, {"device_map": device}), (Llama, {"use_kernels": False})]:
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            with GANZero.init_sharded(device):
                model = cls.from_pretrained(large / cls.__name__ / "several", **options)
            sizes = [param.nbytes for param in model.parameters()]
            assert not whole_parameters(model) and all(param.is_cuda for param in model.parameters())
            # A loader still holds one tensor while it reads the next.
            assert torch.cuda.max_memory_allocated() - before < sum(sizes) / 2 + 2 * max(sizes)

    ranks.on("cuda", 2).run(job, timeout=280)


def test_releasing_a_mapped_file_keeps_the_edits_of_its_tensors(two_ranks, tmp_path):
    safetensors.torch.save_file({str(n): torch.ones(300, 300) for n in range(4)}, tmp_path / "file")

    def job():
        with GANZero.init_sharded("cpu"):
            tensors = safetensors.torch.load_file(tmp_path / "file")
            tensors["3"][100:200] = 2
            layers = nn.Sequential(*(nn.Linear(300, 300, bias=False, device="meta") for _ in range(4)))
            layers.load_state_dict({f"{n}.weight": tensor for n, tensor in tensors.items()}, assign=True)
            assert not whole_parameters(layers)
        return [layer.weight.mean().item() for layer in layers], tensors["3"].mean().item()

    for means, edited in two_ranks.run(job):
        assert [*means, edited] == pytest.approx([1, 1, 1, 4 / 3, 4 / 3])


def test_a_network_runs_inside_the_block_and_before_training(two_ranks):
    def job():
        def build():
            torch.manual_seed(0)
            layers = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
            return layers, layers(torch.ones(4))

        with GANZero.init_sharded("cpu"):
            layers, inside = build()
            entries = layers.state_dict()
            if dist.get_rank() == 1:  # Only a loader's state dict is lazy.
                torch.save(entries, io.BytesIO())
        after = layers(torch.ones(4))
        GANZero(layers, {}, stage=3).close()
        assert torch.equal(inside, build()[1]) and torch.equal(after, inside)

    two_ranks.run(job)


def test_what_cannot_be_sharded_as_it_comes_is_reported(two_ranks):
    def job():
        with pytest.warns(UserWarning, match="another thread"), GANZero.init_sharded("cpu"):
            layer = nn.Linear(4, 4, device="meta")
            thread = threading.Thread(target=lambda: layer.to_empty(device="cpu"))
            thread.start(), thread.join()
        assert not whole_parameters(layer)

        with GANZero.init_sharded("cpu"):
            unloaded = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4, device="meta"))
        with pytest.raises(ValueError, match=r"1\.weight has no values yet"):
            GANZero(unloaded, {}, stage=3)

        with GANZero.init_sharded("cpu"):
            twins = {name: nn.Linear(4, 4) for name in sorted("ab", reverse=dist.get_rank() == 1)}
        with pytest.raises(gan_zero.CollectiveError, match="order of building"):
            GANZero(dict(sorted(twins.items())), {}, stage=3)

        with pytest.raises(gan_zero.CollectiveError, match="different modules"), GANZero.init_sharded("cpu"):
            nn.Sequential(*(nn.Linear(4, 4, device="meta") for _ in range(1 + dist.get_rank()))).to_empty(device="cpu")

    two_ranks.run(job)


def test_copies_are_sharded_if_their_originals_were_built_in_the_block(two_ranks):
    def job():
        outside = nn.Linear(4, 4)
        with GANZero.init_sharded("cpu"):
            plain, built = copy.deepcopy(outside), copy.deepcopy(nn.Linear(4, 4))
            filled = copy.deepcopy(nn.Linear(4, 4, device="meta")).to_empty(device="cpu")
            return [whole_parameters(module) for module in (plain, built, filled)]

    assert two_ranks.run(job) == [[["weight", "bias"], [], []]] * 2
