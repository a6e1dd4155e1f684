"""Writes the players of stock DeepSpeed checkpoints as one checkpoint of ours, in one process."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from gan_zero.checkpoint import Snapshot, Writer, buffer_key, optimizer_key, weight_key
from gan_zero.checkpoint.plain import byte_bar
from gan_zero.comm.group import Group
from gan_zero.zero.deepspeed.importing.players import ImportedPlayer
from gan_zero.zero.deepspeed.importing.streaming import compare_weights, pieces_of
from gan_zero.zero.deepspeed.stock_checkpoint import ScatteredTensor, StockCheckpoint
from gan_zero.zero.loss_scale import LossScale
from gan_zero.zero.state_dict.optimizer_loading import SCHEDULER_PLAYERS


def convert(
    engines: Mapping[str, StockCheckpoint],
    players: Sequence[ImportedPlayer],
    classes: Mapping[str, str],
    output: str,
    *,
    trust: bool,
    progress: bool,
) -> None:
    """Write the players as one checkpoint.

    `engines` are by the submodule that each one trained, which is "" for the whole model.
    """
    prefixes = {source: f"{path}." if path else "" for path, source in engines.items()}
    tensors: dict[str, ScatteredTensor] = {}
    model: dict[str, Any] = {"keys": [], "aliases": {}, "extra": {}, "metadata": {}}
    for source, prefix in prefixes.items():
        compare_weights(source.copies, trust=trust)
        tensors |= {weight_key(prefix + name): tensor for name, tensor in source.weights.items()}
        tensors |= {buffer_key(0, prefix + name): tensor for name, tensor in source.buffers.items()}
        for name, moments in source.moments.items():
            tensors |= {optimizer_key(prefix + name, slot): tensor for slot, tensor in moments.items()}
        model["keys"] += [prefix + name for name in source.names]
        model["aliases"] |= {prefix + name: prefix + first for name, first in source.aliases.items()}
        model["extra"] |= {prefix + name: value for name, value in source.extra.items()}
        model["metadata"] |= {(prefix + path).removesuffix("."): entry for path, entry in source.metadata.items()}

    saved = {player.name: _player(player, prefixes[player.source], classes[player.name]) for player in players}
    state: dict[str, Any] = {"model": model, "players": saved}
    if scales := [source.loss_scale for source in prefixes if source.loss_scale]:
        state["loss_scale"] = LossScale(min(scales)).saved()
    if "" not in engines:
        state["extra"] = {path: source.client_state for path, source in engines.items()}
    elif "pytorch-lightning_version" in engines[""].client_state:
        state |= _trainer_sections(engines[""].client_state, players)
    else:
        client = state["extra"] = dict(engines[""].client_state)
        if scheduler := client.get("lr_scheduler"):
            client["lr_scheduler"] = {player.name: player.scheduler_state(scheduler) for player in players}

    total = sum(len(run.elements) * tensor.dtype.itemsize for tensor in tensors.values() for run in tensor.runs)
    with byte_bar("Importing", total, progress) as bar:
        pieces = pieces_of(tensors, trust=trust, on_read=lambda end: bar.update(max(end - bar.n, 0)))
        Writer(Group()).save(output, Snapshot(pieces, state))


def _player(player: ImportedPlayer, prefix: str, class_name: str) -> dict[str, Any]:
    source = player.source
    return {
        "class": class_name,
        "param_groups": [
            source.groups[number].options | {"params": [prefix + name for name in names]}
            for number, names in player.groups.items()
        ],
        # Copies, because torch counts a step in place, and would count a shared tensor once for each parameter.
        "state": {prefix + name: copy.deepcopy(source.counters[name]) for name in player.parameters},
        "loss_scale": LossScale(source.loss_scale).saved() if source.loss_scale else None,
    }


def _trainer_sections(client: Mapping[str, Any], players: Sequence[ImportedPlayer]) -> dict[str, Any]:
    """Return the sections for a trainer's state, which Lightning's `DeepSpeedStrategy` saves as the client's."""
    trainer = {key: value for key, value in client.items() if key != "lr_scheduler"}
    schedulers = client.get("lr_schedulers", [])
    trainer["lr_schedulers"] = [player.scheduler_state(each) for player in players for each in schedulers]
    trainer[SCHEDULER_PLAYERS] = [player.name for player in players for _ in schedulers]
    # Lightning counts `global_step` apart for manual optimization, which several optimizers need.
    for key, progress in trainer.get("loops", {}).get("fit_loop", {}).items():
        if key.endswith(".optim_step_progress"):
            progress["total"] = dict.fromkeys(progress["total"], trainer["global_step"])
    names = [key for key in trainer if key.endswith(("hyper_parameters", "hparams_name", "hparams_type"))]
    return {"hyper_parameters": {key: trainer.pop(key) for key in names}, "trainer": trainer}
