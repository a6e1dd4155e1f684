"""The teachers and pictures that the distillation example takes, and those that it refuses."""

import gzip
import json

import numpy as np
import pytest
import timm
import torch
from diffusers import DDIMPipeline, DDIMScheduler, DDPMScheduler, ScoreSdeVeScheduler
from distill_kit import save_pictures, save_teacher, script, tiny_unet
from dmd2.diffusion import Diffusion
from dmd2.images import Images
from dmd2.module import Distillation
from PIL import Image

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("prediction_type", ["epsilon", "v_prediction", "sample"])
def test_a_perfect_prediction_gives_the_image_back(tmp_path, prediction_type):
    diffusion = Diffusion(save_teacher(tmp_path, prediction_type))
    (image, noise), t = torch.randn(2, 3, 3, 4, 4), torch.tensor([0, 400, 900])
    noisy = diffusion.add_noise(image, noise, t)
    torch.testing.assert_close(noisy, DDPMScheduler().add_noise(image, noise, t))
    found = diffusion.to_image(diffusion.target(image, noise, t), noisy, t)
    torch.testing.assert_close(found, image, atol=1e-4, rtol=0)


def test_without_data_the_real_images_are_the_teachers_ddim_samples(tmp_path):
    module = Distillation(save_teacher(tmp_path), teacher_steps=3)
    module.configure_model()
    pipeline = DDIMPipeline(tiny_unet().eval(), DDIMScheduler(timestep_spacing="trailing"))
    expected = pipeline(2, torch.Generator().manual_seed(7), num_inference_steps=3, output_type="pt").images
    torch.testing.assert_close(module.shared_forward((7, 2)) / 2 + 0.5, expected)
    del module.teacher  # They are drawn once.
    torch.testing.assert_close(module.shared_forward((7, 2)) / 2 + 0.5, expected)


def test_a_teacher_may_have_its_files_at_the_top_and_no_scheduler(tmp_path):
    tiny_unet(sample_size=(4, 6)).save_pretrained(tmp_path)
    bare = Diffusion(str(tmp_path))
    assert (bare.shape, bare.has_scheduler, bare.load_unet().config.dropout) == ((3, 4, 6), False, 0.1)
    scheduler = DDPMScheduler(num_train_timesteps=500, prediction_type="sample", beta_schedule="sigmoid")
    scheduler.save_pretrained(tmp_path)
    flat = Diffusion(str(tmp_path))
    assert (flat.has_scheduler, len(flat.scheduler), flat.prediction_type) == (True, 500, "sample")
    torch.testing.assert_close(flat.alphas.square(), scheduler.alphas_cumprod)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--teacher empty", "Found no UNet"),
        ("--teacher conditional", "not an unconditional"),
        ("--teacher sde", "ScoreSdeVeScheduler"),
        ("--teacher latent --data empty", "draws latents"),
        ("--data empty", "has no pictures"),
        ("--outdir memory://bucket/run", "not a URL"),
        ("--batch 3 --devices 2", "multiple of 2"),
        ("--offload-teacher --stage 2", "needs --stage 3"),
        ("--timestep 1000", "from 0 to 999"),
        ("--steps 0", "from 1 up"),
        ("--lr nan", "from 0.0 up"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    for name in ("teacher", "sde", "latent"):
        tiny_unet().save_config(name)
    tiny_unet(num_class_embeds=2).save_config("conditional")
    ScoreSdeVeScheduler().save_config("sde")
    (tmp_path / "latent" / "model_index.json").write_text(json.dumps({"vqvae": ["diffusers", "VQModel"]}))
    with pytest.raises(SystemExit, match="2"):
        script("train")["main"](f"--teacher teacher --outdir run {flags}".split())
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_pictures_are_read_as_people_keep_them(tmp_path):
    (tmp_path / "@eaDir").mkdir()
    (tmp_path / "folder.png").mkdir()
    Image.new("L", (4, 4)).save(tmp_path / "@eaDir" / "thumbnail.jpg")
    Image.new("RGB", (9, 5), (255, 0, 51)).save(tmp_path / "a.PNG")
    Image.fromarray(np.full((4, 4), 51 * 257, np.uint16)).save(tmp_path / "b.png")
    (tmp_path / "c.png").write_bytes(b"cut off")
    images = Images(tmp_path, (3, 2, 3))
    assert len(images) == 3
    torch.testing.assert_close(images[0], torch.tensor([1, -1, -0.6]).view(3, 1, 1).expand(3, 2, 3))
    torch.testing.assert_close(images[1], torch.full((3, 2, 3), -0.6))
    with pytest.raises(OSError, match=r"Can't read .*c\.png"):
        images[2]


def test_the_teacher_script_ends_with_a_teacher(tmp_path):
    pixels = np.arange(3 * 8 * 8, dtype=np.uint8).reshape(3, 1, 8, 8)
    data = tmp_path / "train-images-idx3-ubyte.gz"
    data.write_bytes(gzip.compress(np.array([2051, 3, 8, 8], ">u4").tobytes() + pixels.tobytes()))
    torch.testing.assert_close(Images(data, (1, 8, 8))[2], torch.tensor(pixels[2]) / 127.5 - 1)
    script("train_teacher")["main"](f"--data {data} --outdir {tmp_path} --steps 2 --batch 2 --size 8".split())
    teacher = Diffusion(str(tmp_path))
    assert teacher.sample(teacher.load_unet(), torch.randn(2, 1, 8, 8), 2).isfinite().all()
    assert (teacher.shape, teacher.prediction_type) == ((1, 8, 8), "v_prediction")


def test_evaluation_gives_equal_networks_equal_scores(tmp_path, monkeypatch, capsys):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: create("test_resnet", num_classes=0))
    teacher = Diffusion(save_teacher(tmp_path / "teacher"))
    DDIMPipeline(teacher.load_unet(), teacher.one_step_scheduler(400)).save_pretrained(tmp_path / "student")
    folders = f"--teacher {teacher.name} --student {tmp_path}/student --outdir {tmp_path}"
    data = save_pictures(tmp_path / "data", 64)
    script("evaluate")["main"](f"{folders} --data {data} --samples 32 --size 16 --teacher-steps 2".split())
    scores = {name: float(score) for name, score in map(str.split, capsys.readouterr().out.splitlines())}
    assert scores["student-1-step"] == scores["student-untrained"] != scores["teacher-1-step"]
    assert scores["real"] < scores["teacher-1-step"]
    assert {picture.stem for picture in tmp_path.glob("*.png")} == scores.keys()
