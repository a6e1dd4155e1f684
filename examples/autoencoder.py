"""Train a VQGAN-style image tokenizer: a codebook, a perceptual term, and a patch discriminator that ramps in.

    python examples/autoencoder.py --devices 2 --stage 3
    python examples/autoencoder.py --data photos --outdir runs/photos

Without --data, it trains on scikit-learn's bundled copy of the UCI handwritten digits. The losses are in
vqgan/module.py, and docs/tokenizer.md describes the rest.
"""

import argparse
import dataclasses
import warnings
from pathlib import Path

import pytorch_lightning as pl
from PIL import Image
from pytorch_lightning.callbacks import ModelCheckpoint, TQDMProgressBar
from pytorch_lightning.loggers import TensorBoardLogger
from torch import Tensor
from torch.utils.data import DataLoader
from vqgan.config import Config
from vqgan.evaluation import Evaluation, evaluate
from vqgan.images import split_digits, split_folder
from vqgan.module import VQGAN
from vqgan.networks import Tokenizer

from gan_zero import EMA, CheckpointError, GANZeroStrategy, Schedule, ScheduleError, load_metadata, load_weights

CONFIGS = Path(__file__).parent / "vqgan"


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--data", type=Path, metavar="DIR", help="a folder of pictures (default: handwritten digits)")
    add("--config", type=Path, metavar="YAML", help="default: vqgan/images.yaml, or for the digits vqgan/digits.yaml")
    add("--outdir", type=Path, metavar="DIR", help="the run's folder; give it again to resume (default: a new one)")
    add("--out", type=Path, help="the final picture (default: reconstructions.png in DIR, or runs/autoencoder.png)")
    add("--steps", type=int, help="stop after this many iterations, in place of the config's `steps`")
    add("--no-discriminator", action="store_true", help="leave out its phase and the adversarial term")
    add("--devices", type=int, default=1, help="GPUs, or CPU ranks, on each node")
    add("--nodes", type=int, default=1, help="machines")
    add("--stage", type=int, choices=range(4), default=2, help="ZeRO stage")
    add("--precision", choices=["32-true", "bf16-mixed"], default="32-true", help="as in Lightning")
    add("--workers", type=int, default=0, help="loader processes for each rank")
    add("--local_rank", help=argparse.SUPPRESS)  # The `deepspeed` launcher passes it.
    return parser


def without_discriminator(schedule: Schedule) -> Schedule:
    """Return the schedule with only the tokenizer's phase, and no weight on the adversarial term."""
    phase = schedule.by_label["tokenizer"]
    phase = dataclasses.replace(phase, terms={**(phase.terms or {}), "adversarial": 0})
    return dataclasses.replace(schedule, phases=(phase,))


def make_trainer(args: argparse.Namespace, config: Config, held_out: Tensor) -> pl.Trainer:
    if args.outdir:
        logger = TensorBoardLogger(args.outdir, name="", version="", default_hp_metric=False)
    else:
        logger = TensorBoardLogger(args.out.parent, name="autoencoder", default_hp_metric=False)
    ema = EMA("tokenizer", half_life=config.ema_half_life, ramp_up=0.05)
    saver = ModelCheckpoint(
        logger.log_dir,
        every_n_train_steps=config.save_every,
        save_top_k=0,
        save_last=True,
        enable_version_counter=False,
    )
    return pl.Trainer(
        devices=args.devices,
        num_nodes=args.nodes,
        precision=args.precision,
        strategy=GANZeroStrategy(stage=args.stage, exclude_frozen_parameters=True),
        max_steps=config.steps if args.steps is None else args.steps,
        callbacks=[ema, Evaluation(ema, held_out), saver, TQDMProgressBar()],
        logger=logger,
    )


def find_checkpoint(outdir: Path | None, module: VQGAN) -> Path | None:
    """Return the checkpoint to resume from, if any. Raises if it would override a setting of the config."""
    if outdir is None or not (last := outdir / "last.ckpt").exists():
        return None
    saved = load_metadata(last)["hyper_parameters"]
    for key in ("tokenizer", "discriminator", "perceptual", "learning_rate", "betas"):
        if saved[key] != module.hparams[key]:
            raise ValueError(f"{last} has `{key}: {saved[key]}`. Set that to resume, or give another --outdir.")
    return last


def check_outputs(args: argparse.Namespace) -> None:
    """Raise now if the results couldn't be written, or would later be taken for training pictures."""
    if Image.registered_extensions().get(args.out.suffix.lower()) not in Image.SAVE or args.out.is_dir():
        raise ValueError(f"--out must name a picture, such as copies.png, not {args.out}. For a folder, use --outdir.")
    for folder in filter(None, (args.outdir, args.out.parent)):
        if args.data and folder.resolve().is_relative_to(args.data.resolve()):
            raise ValueError(f"The results would go to {folder}, among the pictures. Write them outside {args.data}.")
        folder.mkdir(parents=True, exist_ok=True)


def train(args: argparse.Namespace) -> None:
    args.out = args.out or (args.outdir / "reconstructions.png" if args.outdir else Path("runs/autoencoder.png"))
    check_outputs(args)
    config = Config.load(args.config or CONFIGS / ("images.yaml" if args.data else "digits.yaml"))
    if args.data:
        training, held_out = split_folder(args.data, config.tokenizer, config.held_out)
    else:
        training, held_out = split_digits(config.tokenizer, config.held_out)
    trainer = make_trainer(args, config, held_out)
    if len(training) < (needed := config.batch_size * trainer.world_size):
        raise ValueError(
            f"Too few pictures: {len(training)} are left after holding out {len(held_out)}, and one iteration takes "
            f"{needed}. Add pictures, or lower `batch_size` or --devices."
        )

    pl.seed_everything(0, verbose=False)
    module = VQGAN(config)
    if args.no_discriminator:
        module.schedule = without_discriminator(module.schedule)
    loader = DataLoader(training, config.batch_size, shuffle=True, drop_last=True, num_workers=args.workers)
    trainer.fit(module, loader, ckpt_path=find_checkpoint(args.outdir, module))

    last = Path(trainer.checkpoint_callback.dirpath, "last.ckpt")  # Rank 0 has chosen the folder.
    trainer.save_checkpoint(last, weights_only=False)
    if trainer.is_global_zero:
        tokenizer, exported = Tokenizer(config.tokenizer), last.with_name("tokenizer.safetensors")
        tokenizer.load_state_dict(load_weights(last, submodule="tokenizer", ema=True))
        tokenizer.save(exported)
        device = trainer.strategy.root_device
        scores = evaluate(tokenizer.to(device), held_out, args.out, device)
        print(
            "Held-out L1 error: {l1:.4f}. PSNR: {psnr:.2f} dB. Detail: {detail:.0%}. Codes: {codes}.".format(**scores)
        )
        print(f"Pictures above their copies: {args.out}\nThe tokenizer: {exported}")


def main(argv: list[str] | None = None) -> None:
    parser = make_parser()
    warnings.filterwarnings(
        "ignore", ".*(in eval mode|LeafSpec|exists and is not empty|before the epoch|logging interval)"
    )
    try:
        train(parser.parse_args(argv))
    except (ValueError, OSError, CheckpointError, ScheduleError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
