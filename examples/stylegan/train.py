"""Train StyleGAN2-ADA. For a first run: python train.py --data digits --outdir runs"""

import argparse
import os
import re
import shlex
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import yaml
from stylegan2 import arguments
from stylegan2.config import AUGMENTATIONS, AUGPIPES, Config, preset_names
from stylegan2.errors import InputError, exit_on_input_error
from stylegan2.hardware import Hardware, add_hardware_arguments, hardware_from
from stylegan2.initial import read_initial
from stylegan2.interrupt import SaveOnInterrupt
from stylegan2.plan import Plan, plan_new, plan_resumed
from stylegan2.restarts import checkpoint_of_earlier_attempt, remember_run, require_first_attempt
from stylegan2.runs import claimed, create_run, find_checkpoint, link_last, own_folder, require_apart
from stylegan2.summary import describe, memory_advice
from stylegan2.weights import StateDict

if TYPE_CHECKING:
    from stylegan2.fid import FID


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = arguments.Parser(__doc__)
    switch: dict[str, Any] = {"type": arguments.boolean, "nargs": "?", "const": True, "metavar": "0|1"}
    parser.add_argument(
        "--outdir", type=Path, help="the run gets a new numbered folder in here; without it, --resume stays in its own"
    )
    parser.add_argument("--dry-run", "-n", action="store_true", help="check the data, print the settings and stop")
    start = parser.add_mutually_exclusive_group()
    start.add_argument(
        "--resume", type=Path, metavar="PATH", help="continue a checkpoint, a run, or the newest run in a folder"
    )
    start.add_argument(
        "--init", type=Path, metavar="PATH", help="start a new run from a checkpoint's or a file's weights"
    )

    add = parser.add_argument_group("data").add_argument
    add("--data", metavar="PATH", help="a folder or zip of images, IDX files, or `digits`")
    add("--resolution", type=int, help="crop and resize to this power of two (the nearest to the images' size)")
    add("--channels", dest="image_channels", type=int, choices=(1, 3), help="grey or colour (as the images are)")
    add("--cond", **switch, help="condition on the labels")
    add("--labels", choices=("file", "folders"), help="take labels from dataset.json or from folder names (file)")
    add("--mirror", **switch, help="also train on mirror images")

    add = parser.add_argument_group("training (the preset has the defaults)").add_argument
    add("--cfg", metavar="NAME", help=f"{', '.join(preset_names())}, or a YAML file (auto; tiny for digits)")
    add("--kimg", type=float, help="stop once this many thousand real images have been seen")
    add("--batch", type=int, help="images in an iteration, over all ranks")
    add("--micro-batch", type=int, metavar="N", help="the most images that a rank runs at once")
    add("--lr", type=float, help="learning rate of both networks")
    add("--gamma", type=float, help="weight of the R1 penalty")
    add("--aug", choices=AUGMENTATIONS, help="adaptive augmentation, a fixed probability, or none")
    add("--augpipe", choices=AUGPIPES, help="which groups of augmentations to use (bgc)")
    add("--p", type=float, help="probability for --aug fixed")
    add("--target", type=float, help="the mean sign of D on reals that --aug ada aims for")
    add("--freezed", type=int, metavar="N", help="freeze the discriminator's first N layers")
    add("--precision", type=arguments.precision, help="fp32, bf16 or fp16 (half on a GPU, fp32 on a CPU)")
    add("--fp32", **switch, help="the same as --precision fp32")
    add("--snap", type=float, metavar="TICKS", help="ticks of 4 kimg between snapshots")
    add("--seed", type=int)

    add = parser.add_argument_group("quality").add_argument
    add(
        "--metrics",
        choices=("none", "fid", "fid50k_full"),
        default="none",
        help="what to measure at each snapshot (none)",
    )
    arguments.add_fid_arguments(add)
    add_hardware_arguments(parser)
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # the `deepspeed` launcher passes it

    args = parser.parse_args(argv)
    if args.outdir is None and args.resume is None:
        parser.error("a new run needs --outdir; add it")
    if args.metrics == "none" and (args.fid_network or args.fid_size or args.fid_samples):
        parser.error("the --fid options do nothing without --metrics fid; add it")
    if args.fp32:
        if args.precision not in (None, "fp32"):
            parser.error(f"--fp32 contradicts --precision {args.precision}; leave one out")
        args.precision = "fp32"
    return args


def load_fid(args: argparse.Namespace, plan: Plan, hardware: Hardware) -> "FID":
    """Load the feature network, and return the FID that the run measures at each snapshot."""
    from stylegan2.features import STANDARD_SAMPLES, features_name, load_features
    from stylegan2.fid import FID

    if len(plan.dataset) < 2:
        raise InputError("FID needs at least two real images. Add more, or leave out --metrics fid.")
    return FID(
        plan.dataset,
        load_features(args.fid_network, args.fid_size),
        name=features_name(args.fid_network, args.fid_size),
        samples=args.fid_samples or STANDARD_SAMPLES,
        batch=plan.config.images_at_once(hardware.ranks),
        workers=hardware.workers,
    )


def prepare_run(args: argparse.Namespace, plan: Plan, stack: ExitStack) -> Path:
    """Makes the run's folder, or readies the one that it goes on in."""
    config = plan.config
    description = re.sub(r"[^\w.-]+", "_", f"{Path(config.data).stem}-{Path(config.cfg).stem}")
    run = args.run or create_run(args.outdir, description)
    stack.enter_context(claimed(run))
    if args.run and os.path.realpath(run / "last.ckpt") != os.path.realpath(args.resume):
        link_last(args.resume)  # a signal replaces `last.ckpt` only if the run came from it
    (run / "config.yaml").write_text(yaml.safe_dump(asdict(config), sort_keys=False))
    remember_run(run)
    return run


def train(
    args: argparse.Namespace,
    plan: Plan,
    hardware: Hardware,
    initial: dict[str, StateDict],
    fid: "FID | None",
    summary: str,
    stack: ExitStack,
) -> None:
    interrupt = stack.enter_context(SaveOnInterrupt())
    # Lightning and DeepSpeed take seconds to import, which a mistyped option should not wait for.
    from pytorch_lightning.callbacks import LambdaCallback
    from pytorch_lightning.loggers import TensorBoardLogger
    from pytorch_lightning.utilities.exceptions import SIGTERMException
    from stylegan2.module import generator_ema
    from stylegan2.progress import ImageProgress
    from stylegan2.snapshots import Snapshots
    from stylegan2.training import build_module, build_trainer, fit, is_first_rank
    from stylegan2.transfer import Transfer

    module = build_module(plan.config, hardware)
    module.images_seen = plan.done.images
    transfer = [Transfer(module, initial)] if initial else []

    run = args.outdir or args.run
    if is_first_rank(hardware):  # the others run this script too, but rank 0 says where everything is written
        run = prepare_run(args, plan, stack)
        print(f"{summary}\nRun: {run}", flush=True)
    ema = generator_ema(plan.config)
    snapshots = Snapshots(run, plan.dataset, ema, fid)
    trainer = build_trainer(
        hardware,
        iterations=plan.iterations,
        callbacks=[ema, *transfer, ImageProgress(), snapshots, LambdaCallback(setup=interrupt.ready)],
        # A run that was killed has logged past its checkpoint. TensorBoard drops those points.
        logger=TensorBoardLogger(
            run, name="", version="", default_hp_metric=False, purge_step=plan.done.iterations + 1
        ),
        log_every_n_steps=16,
        default_root_dir=run,  # where a signal saves last.ckpt
    )
    if hardware.nodes == 1:  # another machine may never come, and Ctrl-C must end that wait
        interrupt.shield_new_ranks()
    try:
        fit(trainer, module, plan.dataset, hardware, args.resume)
    except SIGTERMException:
        if trainer.is_global_zero:
            print(f"Stopped at {module.images_seen / 1000:g} kimg. To go on, use --resume {shlex.quote(str(run))}")
        raise
    except torch.OutOfMemoryError as error:
        error.add_note(memory_advice(plan.config, hardware))
        raise
    if trainer.is_global_zero:
        print(f"Samples: {snapshots.last_grid}\nCheckpoint: {run / 'last.ckpt'}")


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    changes = {field.name: value for field in fields(Config) if (value := getattr(args, field.name, None)) is not None}
    with exit_on_input_error(), ExitStack() as stack:
        hardware = hardware_from(args)
        if (checkpoint := checkpoint_of_earlier_attempt()) is not None:
            args.resume, args.outdir, args.init, args.cfg = checkpoint, None, None, None
        elif args.outdir:
            require_first_attempt()
        initial = read_initial(args.init) if args.init else None
        if args.resume:
            args.resume = find_checkpoint(args.resume)
            plan = plan_resumed(args.resume, args.cfg, changes, hardware)
        else:
            preset = args.cfg or ("tiny" if args.data == "digits" else "auto")
            plan = plan_new(preset, changes, hardware, trained=initial.architecture if initial else None)
        args.run = None if args.outdir else own_folder(args.resume, plan.done)
        require_apart(args.outdir or args.run, plan.dataset)
        fid = load_fid(args, plan, hardware) if args.metrics != "none" else None
        summary = "\n".join([describe(plan, hardware), *(initial.describe(plan.config) if initial else ())])
        if args.dry_run:
            print(yaml.safe_dump(asdict(plan.config), sort_keys=False), summary, sep="\n")
            return
        states = initial.fitting(plan.config) if initial else {}
        del initial  # the weights are freed as they are loaded
        train(args, plan, hardware, states, fid, summary, stack)


if __name__ == "__main__":
    main()
