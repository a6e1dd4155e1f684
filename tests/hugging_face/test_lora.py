"""Fine-tuning with LoRA: training, resuming without the base, and exporting the adapter alone."""

import contextlib
import os

import diffusers
import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from hf_models import llama, loss_of, unet, whole_parameters
from lightning_fabric import Fabric
from plain_torch import Plain
from stage3_meters import sizes, watching_gathers
from torch import nn

import gan_zero
from gan_zero import GANZero, cli

pytestmark = pytest.mark.slow

UNet, Llama = diffusers.UNet2DConditionModel, transformers.LlamaForCausalLM


def adapted(folder):
    """One adapter is injected by diffusers, and one wrapped by peft. An alpha other than the rank needs the config."""
    torch.manual_seed(1)
    image, text = UNet.from_pretrained(folder / "unet"), Llama.from_pretrained(folder / "llama")
    image.add_adapter(peft.LoraConfig(r=2, lora_alpha=6, target_modules=["to_q", "to_v", "conv_out"]))
    image.enable_gradient_checkpointing()
    text.gradient_checkpointing_enable()
    config = peft.LoraConfig(
        r=2, lora_alpha=6, target_modules=["q_proj"], use_dora=True, modules_to_save=["model.norm"]
    )
    return nn.ModuleDict({"image": image, "text": peft.get_peft_model(text, config)}).train()


def optimizers_of(model):
    """One is given its frozen parameters too."""
    trained = [param for param in model.image.parameters() if param.requires_grad]
    return {
        "image": torch.optim.SGD(trained, lr=0.1, momentum=0.9),
        "text": torch.optim.SGD(model.text.parameters(), lr=0.1, momentum=0.9),
    }


def train(run, model, steps):
    for step in steps:
        for name, network in model.items():
            with run.phase(name) as optimizer:
                run.backward(loss_of(network, 10 * step + dist.get_rank()))
                optimizer.step()


@pytest.fixture(scope="module")
def folder(two_ranks, tmp_path_factory):
    """A run at stage 3, whose every result is compared with plain torch as it goes."""
    folder = tmp_path_factory.mktemp("lora")
    unet().save_pretrained(folder / "unet")
    llama().save_pretrained(folder / "llama")

    def job():
        plain = adapted(folder)
        train(Plain(plain, optimizers_of(plain)), plain, range(3))

        with GANZero.init_sharded("cpu"):
            model = adapted(folder)
        assert not whole_parameters(model)
        zero = GANZero(model, optimizers_of(model), stage=3, deepspeed_config=sizes(tiny=0, max_reuse_distance=0))
        train(zero, model, range(2))
        zero.save(folder / "early", exclude_frozen_parameters=True)
        train(zero, model, [2])
        with watching_gathers() as gathers:
            zero.save(folder / "last", exclude_frozen_parameters=True)
            for name, network in model.items():
                gan_zero.export_adapter(network, folder / f"live-{name}")
        assert bool(gathers) == (torch.distributed.get_rank() == 0)  # The other rank only sends its parts.
        assert all("lora_" in name or "modules_to_save" in name for name in gathers)

        resumed = adapted(folder)
        again = GANZero(resumed, optimizers_of(resumed), stage=1)
        again.load(folder / "early")
        train(again, resumed, [2])
        for ours in (model, resumed):
            torch.testing.assert_close(ours.state_dict(), plain.state_dict())
        return {name: loss_of(network.eval(), 0).detach() for name, network in plain.items()}

    torch.save(two_ranks.run(job, timeout=280)[0], folder / "losses")
    return folder


def test_the_checkpoint_holds_the_adapters_alone(folder, capsys):
    with pytest.warns(UserWarning, match=r"exclude_frozen_parameters=True`, and lacks image\.conv_in\.weight"):
        weights = gan_zero.load_weights(folder / "last")
    assert weights and all("lora_" in name or "modules_to_save" in name for name in weights)
    cli.main(["inspect", str(folder / "last")])
    shown = capsys.readouterr().out
    assert "frozen weights of image, text" in shown and '"default" in text.base_model.model' in shown


@pytest.mark.parametrize("source", ["live", "saved"])
def test_peft_and_diffusers_open_an_exported_adapter(folder, source):
    expected = torch.load(folder / "losses")
    for name in expected if source == "saved" else ():
        arguments = [str(folder / "last"), str(folder / f"saved-{name}"), "--adapter", "--submodule", name]
        assert not cli.main(["export", *arguments])

    image, text = str(folder / f"{source}-image"), str(folder / f"{source}-text")
    piped, direct = (UNet.from_pretrained(folder / "unet") for _ in range(2))
    assert abs(loss_of(direct, 0) - expected["image"]) > 1e-3
    others = dict.fromkeys(["vae", "text_encoder", "tokenizer", "safety_checker", "feature_extractor"])
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    pipeline = diffusers.StableDiffusionPipeline(
        unet=piped, scheduler=scheduler, requires_safety_checker=False, **others
    )
    pipeline.load_lora_weights(image)
    direct.load_lora_adapter(image, prefix="unet", use_safetensors=True)
    for network in (piped, direct, peft.PeftModel.from_pretrained(UNet.from_pretrained(folder / "unet"), image)):
        torch.testing.assert_close(loss_of(network, 0), expected["image"])
    for network in (peft.PeftModel.from_pretrained(llama(), text), peft.AutoPeftModel.from_pretrained(text)):
        torch.testing.assert_close(loss_of(network.eval(), 0), expected["text"])


def test_an_export_must_name_one_adapter_and_overwrites_nothing(folder, capsys):
    def error_of(output, *options):
        assert cli.main(["export", str(folder / "last"), str(folder / output), *options])
        return capsys.readouterr().err

    assert '"default" in image, "default" in text.base_model.model' in error_of("none", "--adapter")
    assert "Name one of them" in error_of("none", "--adapter", "other", "--submodule", "image")
    assert "--force" in error_of("live-image", "--adapter", "--submodule", "image")
    assert not os.path.exists(folder / "none")
    with pytest.raises(gan_zero.CheckpointError, match="no LoRA adapter"):
        gan_zero.export_adapter(nn.Linear(1, 1), folder / "none")


def test_save_pretrained_at_stage_3(two_ranks, folder):
    def job():
        with GANZero.init_sharded("cpu"):
            image, text = UNet.from_pretrained(folder / "unet"), Llama.from_pretrained(folder / "llama")
        # An adapter may also be added to the sharded base afterwards.
        wrapped = peft.get_peft_model(text, peft.LoraConfig(target_modules=["q_proj"]))
        with contextlib.closing(GANZero({"image": image, "text": wrapped}, {}, stage=3)):
            assert not whole_parameters(wrapped)
            with gan_zero.gathered(wrapped):
                merged = wrapped.merge_and_unload()
            for name, network in {"image": image, "text": merged}.items():
                with gan_zero.gathered(network):
                    if dist.get_rank() == 0:
                        network.save_pretrained(folder / f"whole-{name}")
            states = gan_zero.full_state_dict(image), gan_zero.full_state_dict(merged)
            if dist.get_rank() == 0:
                image.save_config(folder / "host-image")
                safetensors.torch.save_file(states[0], folder / "host-image/diffusion_pytorch_model.safetensors")
                merged.save_pretrained(folder / "host-text", state_dict=states[1])

    two_ranks.run(job, timeout=240)
    for way in ("whole", "host"):
        torch.testing.assert_close(UNet.from_pretrained(folder / f"{way}-image").state_dict(), unet().state_dict())
        torch.testing.assert_close(Llama.from_pretrained(folder / f"{way}-text").state_dict(), llama().state_dict())


def test_an_adapter_that_fabric_saved_goes_by_the_key_of_its_network(two_ranks, tmp_path):
    def job():
        fabric = Fabric(accelerator="cpu", devices=2, strategy=gan_zero.FabricStrategy())
        fabric.launch()
        config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
        student, critic = (fabric.setup(peft.get_peft_model(nn.Sequential(nn.Linear(2, 2)), config)) for _ in range(2))
        fabric.save(tmp_path / "saved", {"critic": critic, "student": student})
        return student.base_model.model[0].lora_B["default"].weight.detach()

    expected = two_ranks.run(job)[0]
    assert not cli.main(["export", str(tmp_path / "saved"), str(tmp_path), "--adapter", "--submodule", "student"])
    saved = safetensors.torch.load_file(tmp_path / "adapter_model.safetensors")
    assert torch.equal(saved["base_model.model.0.lora_B.weight"], expected)


def test_the_average_of_an_adapter_is_exported(tmp_path):
    network = peft.get_peft_model(nn.Sequential(nn.Linear(2, 2)), peft.LoraConfig(target_modules=["0"]))
    zero = GANZero({"network": network}, {"network": torch.optim.Adam(network.parameters())})
    ema = zero.ema("network", decay=0.75)
    nn.init.ones_(network.base_model.model[0].lora_B["default"].weight)
    ema.update()
    zero.save(tmp_path / "saved", exclude_frozen_parameters=True)
    assert not cli.main(["export", str(tmp_path / "saved"), str(tmp_path / "from-disk"), "--adapter", "--ema"])
    with ema.applied():
        gan_zero.export_adapter(network, tmp_path / "live")
    for name in ("from-disk", "live"):
        saved = safetensors.torch.load_file(tmp_path / name / "adapter_model.safetensors")
        assert saved["base_model.model.0.lora_B.weight"].unique().tolist() == [0.25]
