"""Our objects in a checkpoint's pickles: those of the releases open, and new ones name only public paths.

The folders `format-1-objects-COMMIT` are what `save_objects` wrote under the releases of those commits.
"""

import copy
import io
import pickle
import pickletools
import pkgutil
import zipfile
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from pytorch_lightning.demos.boring_classes import BoringModel
from torch.utils.data import DataLoader

import gan_zero
import gan_zero.lightning
from gan_zero.checkpoint import pickles
from gan_zero.cli import main
from gan_zero.schedule import Phase, PlayerRules

HERE = Path(__file__).parent
SCHEDULE = {"phases": [{"name": "generator", "every": 2}], "players": {"generator": {"clip_norm": 3}}}
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
PACKAGES = gan_zero, gan_zero.lightning


def plain_fit(model, ema, steps):
    run = pl.Trainer(max_steps=steps, callbacks=[ema], enable_checkpointing=False, limit_val_batches=0, **QUIET)
    run.fit(model, DataLoader([torch.ones(32)] * 4))


def save_objects(folder):
    """Save a run whose hook adds each of our objects that a user can get hold of."""
    plain_fit(averaged := BoringModel(), ema := gan_zero.EMA("layer", decay=0.5), steps=3)
    model, loader = BoringModel(), DataLoader([torch.ones(32)] * 2, num_workers=1, worker_init_fn=abs)
    monitors = [ModelCheckpoint(folder / "run", every_n_train_steps=1), EarlyStopping("loss", strict=False)]

    def add_objects(run, module, checkpoint):
        checkpoint["objects"] = {
            "ema": (ema, averaged, {name: each.clone() for name, each in ema.state_dict()["weights"].items()}),
            "monitors": monitors,
            "loader": run.train_dataloader,
            "copy": copy.deepcopy(model.layer),
            "report": (report := gan_zero.memory_report(model), report.bytes(kind="weights", place="host")),
            "schedule": gan_zero.Schedule.load(SCHEDULE),
            "names": [getattr(package, name) for package in PACKAGES for name in package.__all__],
        }

    def save(run, *_):
        run.callbacks.append(LambdaCallback(on_save_checkpoint=add_objects))
        run.save_checkpoint(folder / "objects")
        run.callbacks.pop()

    callbacks = [*monitors, LambdaCallback(on_train_epoch_end=save)]
    strategy = gan_zero.GANZeroStrategy(stage=3, offload_parameters=True)  # Or so small a layer gets no hooks.
    pl.Trainer(max_epochs=1, strategy=strategy, callbacks=callbacks, limit_val_batches=0, **QUIET).fit(model, loader)


def check_objects(objects):
    weight, bias = objects["copy"].weight, objects["copy"].bias
    torch.testing.assert_close(objects["copy"](torch.ones(32)), weight.sum(1) + bias)
    assert objects["schedule"] == gan_zero.Schedule.load(SCHEDULE)
    report, weight_bytes = objects["report"]
    assert report.bytes(kind="weights", place="host") == weight_bytes != [0] and "stage 3" in str(report)
    assert [type(each) for each in objects["monitors"]] == [ModelCheckpoint, EarlyStopping]
    assert objects["monitors"][1].monitor == "loss"
    assert callable(objects["loader"].worker_init_fn) and len(objects["loader"]) == 2
    assert set(objects["names"]) <= {getattr(package, name) for package in PACKAGES for name in package.__all__}

    ema, model, before = objects["ema"]
    plain_fit(model, ema, steps=1)
    expected = {name: (before[name] + live) / 2 for name, live in model.state_dict().items()}
    torch.testing.assert_close(ema.state_dict()["weights"], expected)


def our_paths_in(file):
    with zipfile.ZipFile(file) as archive:
        [data] = [archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl")]
    named = {argument.replace(" ", ".") for code, argument, _ in pickletools.genops(data) if code.name == "GLOBAL"}
    return {path for path in named if path.startswith("gan_zero.")}


def test_a_new_checkpoint_and_its_export_name_only_public_paths(ranks, tmp_path):
    ranks(1).run(save_objects, tmp_path)
    assert main(["export", "--trust", str(tmp_path / "objects"), str(tmp_path / "plain.ckpt")]) == 0
    public = {f"{package.__name__}.{name}" for package in PACKAGES for name in package.__all__}
    public |= {"gan_zero.schedule.Phase", "gan_zero.schedule.PlayerRules", "gan_zero.memory.MemoryReport"}
    for files in (tmp_path.glob("objects/*/*.pt"), [tmp_path / "plain.ckpt"]):
        found = set().union(*map(our_paths_in, files))
        assert "gan_zero.Schedule" in found and not found - public
    objects = gan_zero.load_metadata(tmp_path / "objects", weights_only=False)["objects"]
    assert objects["loader"].worker_init_fn is abs and not objects["copy"]._forward_pre_hooks
    check_objects(objects)


@pytest.mark.parametrize("release", ["7822276", "ada5b8f"])
def test_the_objects_that_a_release_stored_work(release):
    folder = HERE / f"format-1-objects-{release}"
    check_objects(gan_zero.load_metadata(folder, weights_only=False)["objects"])


def test_the_objects_that_the_first_release_stored_without_lightning_work():
    extra = gan_zero.load_metadata(HERE / "format-1-pickles", weights_only=False)["extra"]
    assert extra["copy"](torch.ones(2)).item() == 5
    assert [len(extra["schedule"].due(iteration)) for iteration in range(3)] == [1, 0, 1]
    assert extra["report"].bytes(kind="weights", place="host") == [12] and "stage 3" in str(extra["report"])
    assert extra["ema"].state_key == "EMA(generator)" and extra["ema"].state_dict() == {"iterations": 0, "step": 0}
    assert set(extra["names"]) <= {getattr(package, name) for package in PACKAGES for name in package.__all__}


def test_every_path_in_the_table_leads_somewhere():
    for old, new in pickles.MOVED.items():
        module, _, name = old.rpartition(".")
        found = pickles._Unpickler(io.BytesIO(f"c{module}\n{name}\n.".encode())).load()
        assert found is pkgutil.resolve_name(new), old
    for name in ("LossScale", "StaticLossScale", "DynamicLossScale"):  # In the settings that a memory report held.
        assert pickles._Unpickler(io.BytesIO(f"cgan_zero.zero.loss_scale\n{name}\n.".encode())).load()


def test_a_class_that_the_user_allows_is_allowed_under_its_old_path_too(tmp_path):
    schedule = gan_zero.Schedule.load(SCHEDULE)
    torch.save(schedule, new := tmp_path / "new.pt")
    with zipfile.ZipFile(new) as source, zipfile.ZipFile(old := tmp_path / "old.pt", "w") as target:
        for name in source.namelist():
            data = source.read(name).replace(b"gan_zero.schedule\n", b"gan_zero.schedule.phase\n")
            target.writestr(name, data.replace(b"gan_zero\n", b"gan_zero.schedule.schedule\n"))
    assert our_paths_in(old) <= pickles.MOVED.keys()
    for file in (old, new):
        with torch.serialization.safe_globals([gan_zero.Schedule, Phase, PlayerRules]):
            assert pickles.load(file, weights_only=True) == schedule
        with pytest.raises(pickle.UnpicklingError):
            pickles.load(file, weights_only=True)


def test_a_sharded_average_refuses_to_be_pickled_and_a_spawned_worker_gets_our_start(ranks):
    def check():
        def look(*_):
            with pytest.raises(TypeError, match="sharded can't be pickled"):
                pickle.dumps(ema)
            starts.append(pickle.loads(ForkingPickler.dumps(run.train_dataloader.worker_init_fn)))

        starts, ema = [], gan_zero.EMA("layer", decay=0.5)
        loader = DataLoader([torch.ones(32)], num_workers=1, worker_init_fn=abs)
        options = {"callbacks": [ema, LambdaCallback(on_train_epoch_end=look)], "enable_checkpointing": False}
        run = pl.Trainer(max_epochs=1, strategy=gan_zero.GANZeroStrategy(), limit_val_batches=0, **options, **QUIET)
        run.fit(BoringModel(), loader)
        assert starts[0] is not abs and abs in starts[0].args

    ranks(1).run(check)
