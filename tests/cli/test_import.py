"""`gan-zero import`, on checkpoints that stock DeepSpeed writes."""

import copy
import fractions
import os
import shutil

import pytest
import pytorch_lightning as pl
import stock_deepspeed as stock
import torch
from lightning_support import loader, trainer
from parity import assert_same
from plain_torch import Plain, adam, alternate, batches, d_loss, g_loss, sgd
from ranks_harness import layout
from resident_memory import extra_bytes
from stock_deepspeed import PLAYERS, build, config, groups_of

import gan_zero
from gan_zero.checkpoint import Reader
from gan_zero.cli import main

pytestmark = pytest.mark.slow

BF16 = {"bf16": {"enabled": True}}
MERGED = {
    "stage-1": config(1),
    "stage-2": config(2),
    "stage-3": config(3),
    "round-robin": config(2, {"round_robin_gradients": True, "parameter_alignment": True}),
    "offload": config(2, {"offload_optimizer": {"device": "cpu"}}),
    "sub-groups": config(3, {"sub_group_size": 20}),
    "bf16-stage-2": config(2, **BF16),
    "bf16-stage-3": config(3, **BF16),
    "fp16": config(2, fp16={"enabled": True, "initial_scale_power": 5}),
    "bf16-optimizer": config(1, data_types={"grad_accum_dtype": "fp32"}, **BF16),
}
MIXED = ("stage-1", "bf16-stage-2", "stage-3")


class Workaround(pl.LightningModule):
    """One merged Adam for Lightning's `DeepSpeedStrategy`. Even batches train the discriminator."""

    def __init__(self, width=3):
        super().__init__()
        self.save_hyperparameters()
        for name, network in build().named_children():
            setattr(self, name, network)

    def configure_optimizers(self):
        optimizer = stock.merged_adam(self)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)]

    def training_step(self, batch, index):
        fake = self.generator(batch[1])
        return g_loss(self, fake) if index % 2 else d_loss(self, batch[0], fake)


class OwnOptimizers(gan_zero.GANZeroModule):
    def __init__(self, players):
        super().__init__()
        self.players, self.counters = players, []
        for name, network in build().named_children():
            setattr(self, name, network)

    def configure_optimizers(self):
        optimizers = [adam(groups_of(self, player)) for player in self.players]
        return optimizers, [torch.optim.lr_scheduler.CosineAnnealingLR(each, 5) for each in optimizers]

    def on_train_start(self):
        places = [self.players.index(player) for player in PLAYERS]
        optimizers = [copy.deepcopy(self.optimizers()[place].state_dict()) for place in places]
        self.opened = optimizers, self.lr_schedulers()[places[1]].state_dict()
        self.weights = gan_zero.full_state_dict(self)

    def generator_loss(self, batch):
        self.counters.append((self.current_epoch, self.global_step))
        return g_loss(self, self.generator(batch[1]))

    def discriminator_loss(self, batch):
        return d_loss(self, batch[0], self.generator(batch[1]))


def under_lightning(folder):
    """Its strategy insists on a GPU, which nothing in it needs."""
    from pytorch_lightning.strategies import DeepSpeedStrategy

    class OnCPU(DeepSpeedStrategy):
        root_device = torch.device("cpu", 0)

        def setup_environment(self):
            stock.start()
            self.set_world_ranks()
            self._format_config()
            self._config_initialized = True

    module = Workaround()
    run = pl.Trainer(
        strategy=OnCPU(config=config(2)), accelerator="cpu", **layout(), max_epochs=1, logger=False,
        enable_checkpointing=False, enable_progress_bar=False, use_distributed_sampler=False,
    )  # fmt: skip
    run.fit(module, loader(batches(4)))
    run.save_checkpoint(folder)
    return stock.held(module, [run.strategy.deepspeed_engine])


def one_group_of_sgd(model):
    return sgd([param for param in model.parameters() if param.requires_grad])


def write_all(root):
    found = {name: stock.one_engine(root / name, settings) for name, settings in MERGED.items()}
    found["sgd"] = stock.one_engine(root / "sgd", config(2), one_group_of_sgd, ["momentum_buffer"])
    found["pickled"] = stock.one_engine(root / "pickled", config(1), client_state={"ratio": fractions.Fraction(1, 3)})
    found["wrapped"] = stock.one_engine(root / "wrapped", config(3), wrapper="_forward_module")
    found["two"] = stock.two_engines(root / "two", (2, 1))
    for name in MIXED:
        stock.two_saves(root / f"another {name}", MERGED[name], seed=1)
    found["lightning"] = under_lightning(root / "lightning")
    return found


@pytest.fixture(scope="module")
def saved(ranks, tmp_path_factory):
    """The folder of the checkpoints, and what rank 0 of each run held."""
    root = tmp_path_factory.mktemp("stock [1]")
    return root, ranks(3).run(write_all, root, disposable=True, timeout=240)[0]


def run_import(*words):
    return main(["import", *map(str, words), "--quiet"])


def optimizers_of(model):
    return {player: adam(groups_of(model, player)) for player in PLAYERS}


def fill(model, optimizers, weights, moments, steps):
    model.load_state_dict(weights)
    for optimizer in optimizers.values():
        own = {param for group in optimizer.param_groups for param in group["params"]}
        for name, param in model.named_parameters():
            if param in own:
                optimizer.state[param] = moments[name] | ({"step": torch.tensor(float(steps))} if steps else {})


def goes_on_as_plain_torch(path, weights, moments, steps, stage, make=optimizers_of):
    plain, model = build(1), build(2)
    if "teacher.0.weight" not in weights:
        del plain.teacher, model.teacher
    reference = Plain(plain, make(plain))
    fill(plain, reference.optimizers, weights, moments, steps)
    zero = gan_zero.GANZero(model, make(model), stage=stage, forward_sync_buffers=False)  # As in the reference.
    for optimizer in zero.optimizers.values():
        optimizer.param_groups[0]["lr"] = 5.0  # The checkpoint's must win.
    extra = zero.load(path)
    torch.testing.assert_close(dict(model.state_dict()), dict(plain.state_dict()), rtol=0, atol=0)
    for index, (real, z) in enumerate(batches(2)):
        alternate(zero, model, index, real, z)
        alternate(reference, plain, index, real, z)
    assert_same(dict(model.state_dict()), dict(plain.state_dict()))
    for player, optimizer in zero.optimizers.items():
        assert_same(optimizer.state_dict()["state"], reference.optimizers[player].state_dict()["state"])
    zero.close()
    return extra


@pytest.mark.parametrize("name", MERGED)
def test_a_merged_adam_becomes_two_players_that_go_on(ranks, saved, name, tmp_path, capsys):
    root, held = saved
    assert run_import(root / name, tmp_path / "ours") == 0
    said = " ".join(capsys.readouterr().out.split())
    assert "generator Adam 2 9 4 discriminator Adam 2 6 4" in said
    assert "are pickles" in said and "stepped each on the others' turns" in said
    stage = list(MERGED).index(name) % 4
    extra, _ = ranks(2).run(goes_on_as_plain_torch, tmp_path / "ours", *held[name], 4, stage)
    assert (extra["epoch"], extra["global_steps"]) == (7, 4)
    assert extra["lr_scheduler"]["discriminator"]["base_lrs"] == [0.02, 0.01]


def test_the_loss_scale_comes_along(saved, tmp_path):
    assert run_import(saved[0] / "fp16", tmp_path / "ours") == 0
    reader = Reader(tmp_path / "ours")
    scales = [reader.state("loss_scale"), *(player["loss_scale"] for player in reader.state("players").values())]
    assert [each["scale"] for each in scales] == [32] * 3


def test_two_engines_become_two_players(ranks, saved, tmp_path, capsys):
    root, held = saved
    engines = [
        f"--engine=generator={root}/two/generator",
        f"--engine=discriminator={root}/two/discriminator/global_step2",
    ]
    assert run_import(*engines, tmp_path / "ours") == 0
    assert "others' turns" not in " ".join(capsys.readouterr().out.split())
    extra, _ = ranks(2).run(goes_on_as_plain_torch, tmp_path / "ours", *held["two"], 2, 3)
    assert [each["of"] for each in extra.values()] == list(extra) == list(PLAYERS)


def test_one_group_of_another_optimizer_is_split_by_name(ranks, saved, tmp_path, capsys):
    root, held = saved
    players = ["--player", "discriminator=discriminator", "--player", "generator=generator.0,generator.1"]
    assert run_import(root / "sgd", tmp_path / "ours", *players) == 1
    assert "--optimizer" in capsys.readouterr().err
    assert run_import(root / "sgd", tmp_path / "ours", *players, "--optimizer", "SGD") == 0

    def make(model):
        return {player: sgd(getattr(model, player).parameters()) for player in PLAYERS}

    ranks(2).run(goes_on_as_plain_torch, tmp_path / "ours", *held["sgd"], 0, 2, make)


@pytest.mark.parametrize("players", [PLAYERS, PLAYERS[::-1]])
def test_a_trainer_goes_on_from_the_checkpoint_of_deepspeed_strategy(ranks, saved, tmp_path, players):
    root, held = saved
    assert run_import(root / "lightning", tmp_path / "ours") == 0
    assert gan_zero.load_metadata(tmp_path / "ours")["hyper_parameters"] == {"width": 3}

    def resume():
        module = OwnOptimizers(players)
        trainer(3, max_epochs=2).fit(module, loader(batches(4)), ckpt_path=tmp_path / "ours")
        return module.weights, *module.opened, module.counters

    weights, optimizers, scheduler, counters = ranks(2).run(resume)[0]
    plain = build()
    expected = optimizers_of(plain)
    fill(plain, expected, *held["lightning"], 4)
    assert_same(dict(weights), dict(plain.state_dict()))
    assert_same([each["state"] for each in optimizers], [each.state_dict()["state"] for each in expected.values()])
    assert (scheduler["base_lrs"], scheduler["last_epoch"]) == ([0.02, 0.01], 1)
    assert [group["lr"] for group in optimizers[1]["param_groups"]] == scheduler["_last_lr"]
    assert counters == [(1, step) for step in range(4, 8)]


def test_the_wrapper_of_older_lightning_leaves_the_names(ranks, saved, tmp_path):
    root, held = saved
    assert run_import(root / "wrapped", tmp_path / "ours", *(f"--player={name}={name}" for name in PLAYERS)) == 0
    ranks(2).run(goes_on_as_plain_torch, tmp_path / "ours", *held["wrapped"], 4, 2)


def test_a_pickled_object_is_opened_only_with_trust(saved, tmp_path, capsys):
    assert run_import(saved[0] / "pickled", tmp_path / "ours") == 1
    assert "--trust" in capsys.readouterr().err
    assert run_import(saved[0] / "pickled", tmp_path / "ours", "--trust") == 0
    assert gan_zero.load_metadata(tmp_path / "ours", weights_only=False)["extra"]["ratio"] == fractions.Fraction(1, 3)


def edit(pattern, change):
    def apply(folder):
        for file in folder.glob(f"*/{pattern}"):
            state = torch.load(file, weights_only=False)
            change(state)
            torch.save(state, file)

    return apply


def base_of(state):
    return state["optimizer_state_dict"]["optimizer_state_dict"]


def rename_rank_2(folder):
    (file,) = folder.glob("*/*rank_2*optim*")
    file.rename(file.with_name(file.name.replace("rank_2", "rank_3")))


def empty_the_masters(state):
    state["optimizer_state_dict"]["fp32_flat_groups"][0] = torch.empty(0)


@pytest.mark.parametrize(
    ("damage", "words", "message"),
    [
        (lambda folder: next(folder.glob("*/*rank_1*optim*")).unlink(), [], "saved by 3 ranks, but has 2 optimizer"),
        (lambda folder: next(folder.glob("*/*rank_1*model*")).unlink(), [], "and 2 model files"),
        (lambda folder: next(folder.glob("*/*rank_2*optim*")).write_bytes(b"\x80\x02"), [], "torch's older format"),
        (lambda folder: next(folder.glob("*/*rank_2*optim*")).write_bytes(b"PK\5\6" + bytes(18)), [], "Could not open"),
        (rename_rank_2, [], "zero_pp_rank_3_mp_rank_00_optim_states.pt in place of rank 2's file"),
        (shutil.rmtree, [], "is no DeepSpeed checkpoint"),
        (edit("*rank_1*optim*", lambda state: base_of(state)["state"][0]["step"].add_(1)), [], "from different saves"),
        (edit("*rank_1*optim*", empty_the_masters), [], "its partitions lack a part"),
        (edit("*pp_rank_0*model*", lambda state: state.update(mp_world_size=2)), [], "tensor, pipeline or expert"),
        (edit("*pp_rank_0*model*", dict.clear), [], "not laid out as DeepSpeed's are"),
        (None, ["--player", "g=generator"], '"discriminator.0.weight", which no --player has'),
        (None, ["--player=g=generator,teacher", "--player=d=discriminator"], 'trains nothing in "teacher"'),
        (None, ["--player=g=generator", "--player=g=discriminator"], "the same name"),
        (None, ["--engine=g=folder"], "Give a source and an output, or --engine"),
    ],
)
def test_bad_input_is_explained_and_nothing_is_written(saved, tmp_path, capsys, damage, words, message):
    source = shutil.copytree(saved[0] / "stage-3", tmp_path / "source")
    if damage:
        damage(source)
    assert run_import(source, tmp_path / "ours", *words) == 1
    assert message in capsys.readouterr().err
    assert {path.name for path in tmp_path.iterdir()} <= {"source"}


def refusal(source, capsys, *words):
    assert run_import(source, source.parent / "ours", *words) == 1
    assert not (source.parent / "ours").exists()
    return capsys.readouterr().err


@pytest.mark.parametrize("name", ["stage-1", "bf16-stage-2", "stage-3", "lightning"])
def test_each_file_that_is_cut_or_empty_is_named(saved, tmp_path, capsys, name):
    source = shutil.copytree(saved[0] / name, tmp_path / "source")
    files = [*source.glob("*/*.pt"), source / "latest"]
    assert len(files) == (7 if name == "stage-3" else 5)
    for file in files:
        whole = file.read_bytes()
        for size in (len(whole) - 1, len(whole) // 2, 1, 0):
            os.truncate(file, size)
            said = refusal(source, capsys)
            assert f"{file} " in said and "incomplete" in said and ("is empty" in said) == (size == 0)
        file.write_bytes(bytes(len(whole)))  # What a crash can leave of a file whose data never reached the disk.
        assert f"{file} " in refusal(source, capsys)
        file.write_bytes(whole)


@pytest.mark.parametrize("name", MIXED)
@pytest.mark.parametrize("other", ["the same run", "another run at the same step"])
def test_each_file_from_another_save_is_named(saved, tmp_path, capsys, name, other):
    source = shutil.copytree(saved[0] / f"another {name}" / "2", tmp_path / "source")
    foreign = saved[0] / (f"another {name}/1" if other == "the same run" else f"{name}/global_step4")
    files = list(source.glob("*.pt"))
    # A kill leaves the last of these: all ranks write their model files first.
    for mixed in (*([file] for file in files), list(source.glob("*optim*"))):
        for file in mixed:
            shutil.copy(foreign / file.name, file)
        said = refusal(source, capsys)
        assert "are from different saves" in said and any(str(file) in said for file in mixed)
        shutil.copytree(saved[0] / f"another {name}" / "2", source, dirs_exist_ok=True)
    assert len(files) >= 4 and run_import(source, tmp_path / "ours") == 0


@pytest.mark.parametrize(
    ("name", "pattern", "change", "evidence"),
    [
        ("stage-3", "*rank_1*optim*", lambda state: base_of(state)["param_groups"][1].update(lr=1), "`lr` of group 1"),
        ("stage-3", "*rank_1*optim*", lambda state: state.update(ds_version="0.19.0"), "DeepSpeed's version"),
        ("stage-3", "*model*", lambda state: state["ds_config"].update(gradient_clipping=1), '"gradient_clipping"'),
        ("stage-3", "*model*", lambda state: state.update(global_steps=9), "counts 9 updates and the second 4"),
        ("stage-3", "*model*", lambda state: state["param_shapes"][0].popitem(), "the size of partition 0"),
        ("stage-2", "*model*", lambda state: state["module"]["generator.1.bias"].add_(1), '"generator.1.bias"'),
        (
            "fp16",
            "*rank_2*optim*",
            lambda state: setattr(state["optimizer_state_dict"]["loss_scaler"], "cur_iter", 5),
            "`cur_iter` is 4 in the first and 5 in the second",
        ),
    ],
)
def test_the_refusal_of_a_mix_gives_its_evidence(saved, tmp_path, capsys, name, pattern, change, evidence):
    edit(pattern, change)(source := shutil.copytree(saved[0] / name, tmp_path / "source"))
    said = refusal(source, capsys)
    assert evidence in said and "--same-save" in said


def clip_weights(state):
    for name in state["param_shapes"][2]:
        state["module"][name].clamp_(-0.05, 0.05)


def count_as_an_old_release(state):
    state["ds_version"] = "0.9.5"
    if "global_steps" in state:
        state["global_steps"] -= 1


@pytest.mark.parametrize(
    ("name", "pattern", "change", "words"),
    [
        ("bf16-stage-2", "*model*", clip_weights, []),
        ("stage-2", "*model*", lambda state: state["module"]["generator.1.bias"].add_(1), ["--same-save"]),
        ("stage-3", "*model*", lambda state: state.update(global_steps=6, skipped_steps=2), []),
        ("stage-3", "*states.pt", count_as_an_old_release, []),
        ("stage-3", "*rank_1*", lambda state: state["ds_config"].update(tensorboard={"job_name": "rank 1"}), []),
    ],
)
def test_one_save_may_differ_within_itself(saved, tmp_path, name, pattern, change, words):
    edit(pattern, change)(source := shutil.copytree(saved[0] / name, tmp_path / "source"))
    assert run_import(source, tmp_path / "ours", *words) == 0
    weights = gan_zero.load_weights(tmp_path / "ours")
    for key in ("discriminator.0.weight", "generator.1.bias"):
        assert torch.equal(weights[key], saved[1][name][0][key].to(weights[key].dtype))


@pytest.mark.parametrize(
    ("configured", "decay", "expected"),
    [
        ({"type": "Adam"}, 0.1, "AdamW"),
        ({"type": "Adam", "params": {"adam_w_mode": False}}, 0.1, "Adam"),
        ({"type": "AdamW"}, 0.0, "AdamW"),
        (None, 0.0, "Adam"),
        (None, 0.1, None),
        ("ds_config.json", 0.0, "Adam"),
    ],
)
def test_the_config_says_whether_deepspeeds_kernel_decoupled_the_decay(saved, tmp_path, configured, decay, expected):
    def as_fused_adam(state):
        for group in state["optimizer_state_dict"]["optimizer_state_dict"]["param_groups"]:
            del group["amsgrad"], group["decoupled_weight_decay"]
            group.update(bias_correction=True, weight_decay=decay)

    source = shutil.copytree(saved[0] / "stage-3", tmp_path / "source")
    edit("*optim*", as_fused_adam)(source)
    ds_config = configured if isinstance(configured, str) else {"optimizer": configured}
    edit("*states.pt", lambda state: state.update(ds_config=ds_config))(source)
    assert run_import(source, tmp_path / "ours") == (0 if expected else 1)
    if expected:
        assert Reader(tmp_path / "ours").state("players")["generator"]["class"].endswith(f".{expected}")


def test_an_output_is_replaced_only_by_force(saved, tmp_path):
    (output := tmp_path / "ours").write_text("mine")
    assert run_import(saved[0] / "stage-1", output) == 1
    assert output.read_text() == "mine"
    assert run_import(saved[0] / "stage-1", output, "--force") == 0
    assert main(["verify", str(output), "--quiet"]) == main(["inspect", str(output)]) == 0


def test_the_state_is_never_whole_in_memory(ranks, tmp_path):
    def write():
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(8)))
        engine = stock.start().initialize(model=model, optimizer=adam(model.parameters()), config=config(1))[0]
        stock.step(engine, model(torch.ones(1024)).sum())
        engine.save_checkpoint(tmp_path / "stock")

    def measure():
        from gan_zero.zero.deepspeed.importing import convert, streaming  # noqa: F401

        streaming.WINDOW_BYTES = 2**22
        return extra_bytes(lambda: run_import(tmp_path / "stock", tmp_path / "ours"))

    ranks(1).run(write, disposable=True)
    (peak,) = ranks(1).run(measure, disposable=True)
    state_bytes = 3 * 8 * 4 * 2**20
    assert peak < state_bytes / 4
    assert len(gan_zero.load_weights(tmp_path / "ours")) == 16
