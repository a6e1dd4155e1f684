"""Distil an unconditional diffusers UNet into a one-step generator. Run it again, and it resumes."""

import argparse
import math
import signal
import warnings
from collections.abc import Callable
from pathlib import Path

from dmd2.images import Images
from dmd2.module import Distillation
from dmd2.networks import export
from dmd2.training import Batches, Progress
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import TensorBoardLogger

from gan_zero import EMA, CheckpointError, GANZeroStrategy, load_metadata


def at_least(least: float) -> Callable[[str], float]:
    """Return an argparse type for numbers with this lower limit."""

    def number(text: str) -> float:
        if not least <= (value := type(least)(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"give a number from {least} up, not {text}")
        return value

    return number


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--teacher", required=True, metavar="NAME_OR_FOLDER", help="a diffusers pipeline or UNet2DModel")
    add("--outdir", required=True, type=Path, metavar="DIR", help="for checkpoints, grids and the finished student")
    add("--data", type=Path, help="real images: a folder, or an MNIST-style file; else the teacher draws them")
    add("--teacher-samples", type=at_least(1), default=10000, metavar="N", help="how many it draws")
    add("--teacher-steps", type=at_least(1), default=25, metavar="N", help="DDIM steps for each")
    add("--snap", type=at_least(1), default=500, metavar="N", help="steps between grids and checkpoints")

    add = parser.add_argument_group("training").add_argument
    add("--steps", type=at_least(1), default=10000, help="updates of the critic; the student gets a fifth as many")
    add("--batch", type=at_least(1), default=32, help="images in a step, over all ranks")
    add("--lr", type=at_least(0.0), default=1e-5, help="of both players")
    add("--gan-weight", type=at_least(0.0), default=3e-3, metavar="W", help="of the adversarial losses")
    add("--lora", type=at_least(0), nargs="?", const=16, default=0, metavar="RANK", help="train only adapters (16)")
    add("--ema", type=at_least(0.0), default=100.0, metavar="STEPS", help="half-life of the student's average")
    add("--timestep", type=int, metavar="T", help="the student's; else where the noise is 2.5 times the signal")
    add("--seed", type=at_least(0), default=0, help="of the noise and the order of the data")

    add = parser.add_argument_group("hardware").add_argument
    add("--devices", type=at_least(1), default=1, metavar="N", help="GPUs, or CPU ranks, on each node")
    add("--nodes", type=at_least(1), default=1, metavar="N", help="machines")
    add("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    add("--stage", type=int, choices=range(4), default=3, help="ZeRO stage")
    add("--shard-size", type=lambda text: text if text == "node" else int(text), metavar="N", help='ranks, or "node"')
    add("--precision", choices=["32-true", "bf16-mixed", "bf16-true"], default="32-true", help="as in Lightning")
    add("--checkpoint-activations", action="store_true", help="recompute activations in the backward")
    add("--offload-teacher", action="store_true", help="keep its shards in host memory; needs stage 3")
    add("--offload-optimizer", action="store_true", help="keep Adam's state in host memory")
    add("--workers", type=at_least(0), default=0, metavar="N", help="loader processes for each rank")
    add("--local_rank", help=argparse.SUPPRESS)  # The `deepspeed` launcher passes it.
    return parser


def build(args: argparse.Namespace) -> tuple[Trainer, Distillation, Batches]:
    if args.batch % (ranks := args.devices * args.nodes):
        raise ValueError(f"--batch {args.batch} doesn't divide among {ranks} ranks. Give a multiple of {ranks}.")
    if args.outdir.parts and args.outdir.parts[0].endswith(":"):
        raise ValueError("--outdir must be a folder, not a URL.")
    if args.offload_teacher and args.stage != 3:
        raise ValueError("--offload-teacher needs --stage 3.")
    options = ("lora", "timestep", "lr", "gan_weight", "teacher_steps", "checkpoint_activations", "seed")
    module = Distillation(args.teacher, **{name: getattr(args, name) for name in options})
    if args.data and module.diffusion.is_latent:
        raise ValueError(f"{args.teacher} draws latents, not pictures. Leave out --data.")
    if not module.diffusion.has_scheduler:
        warnings.warn(f"{args.teacher} has no scheduler_config.json, so DDPM's schedule is assumed.", stacklevel=1)
    images = Images(args.data, module.diffusion.shape) if args.data else None

    ema = EMA("student", half_life=args.ema) if args.ema else EMA("student", decay=0.0)
    trainer = Trainer(
        accelerator="cpu" if args.cpu else "auto",
        devices=args.devices,
        num_nodes=args.nodes,
        precision=args.precision,
        strategy=GANZeroStrategy(
            stage=args.stage,
            shard_size=args.shard_size,
            offload_parameters=["teacher"] if args.offload_teacher else False,
            offload_optimizer=args.offload_optimizer,
            exclude_frozen_parameters=True,
        ),
        max_steps=args.steps,
        callbacks=[
            ema,
            Progress(ema, args.outdir / "samples", args.snap),
            ModelCheckpoint(args.outdir, "{step}", every_n_train_steps=args.snap, save_last="link"),
        ],
        logger=TensorBoardLogger(args.outdir, name="", version="", default_hp_metric=False),
        use_distributed_sampler=False,
    )
    return trainer, module, Batches(images, args.batch, args.teacher_samples, args.workers, args.seed)


def check_same_run(checkpoint: Path, module: Distillation) -> None:
    """Raise if the checkpoint is from a run with other settings. gan_zero itself checks the teacher's weights."""
    saved = load_metadata(checkpoint)["hyper_parameters"]
    for name in ("lora", "timestep", "lr"):
        if saved[name] != module.hparams[name]:
            raise ValueError(f"{checkpoint} has --{name} {saved[name]}. Give that to resume, or another --outdir.")


def save_and_stop(*_: object) -> None:
    """Turn Ctrl-C into SIGTERM, on which gan_zero saves and stops. A second Ctrl-C stops at once."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.raise_signal(signal.SIGTERM)


def main(argv: list[str] | None = None) -> None:
    parser = make_parser()
    args = parser.parse_args(argv)
    last = args.outdir / "last.ckpt"
    try:
        trainer, module, batches = build(args)
        if resuming := last.exists():
            check_same_run(last, module)
        args.outdir.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError, EOFError) as error:
        parser.exit(2, f"error: {error}\n")

    warnings.filterwarnings("ignore", ".*(in eval mode|LeafSpec|many workers|exists and is not empty|before the epoch)")
    signal.signal(signal.SIGINT, save_and_stop)
    try:
        trainer.fit(module, datamodule=batches, ckpt_path=last if resuming else None)
        if trainer.global_step % args.snap:
            trainer.save_checkpoint(last)
    except CheckpointError as error:
        parser.exit(2, f"error: {error}\n")
    if trainer.is_global_zero:
        export(last, module.diffusion, args.lora, module.hparams.timestep, args.outdir / "student")
        print(f"Sample with DiffusionPipeline.from_pretrained('{args.outdir / 'student'}')(num_inference_steps=1)")


if __name__ == "__main__":
    main()
