"""The settings that save memory, and what each is taken to cost. The plan and the advice after an error both use it."""

import dataclasses

from gan_zero.zero.settings import Settings


@dataclasses.dataclass(frozen=True)
class Remedy:
    """One way to save memory. Its `cost` is the percentage that it is assumed to add to the time, only to rank it."""

    name: str
    effect: str
    cost: float


STAGES = (
    Remedy("`stage=0`", "shards nothing", 0),
    Remedy("`stage=1`", "shards the optimizer state", 1),
    Remedy("`stage=2`", "also shards the gradients", 2),
    Remedy("`stage=3`", "also shards the weights", 25),  # Less the part of the gathers that `keep_whole` spares.
)
MICRO_BATCHES = Remedy("`micro_batches`", "splits a phase's batch", 15)  # Of its phase, for each doubling.
RECOMPUTE = Remedy("`recompute`", "keeps only the inputs of a phase's blocks", 35)  # Of its phase.
ACROSS_NODES = Remedy("`shard_size`", "shards the state among more ranks", 1)  # Times the stage's cost.
OFFLOAD_OPTIMIZER = Remedy("`offload_optimizer=True`", "moves the optimizer state to host memory", 100)
OFFLOAD_PARAMETERS = Remedy("`offload_parameters=True`", "moves all weights to host memory", 100)

# By label: the stage, and whether the optimizer and the weights are offloaded. Each costs more than those before it.
# Offloading the weights alone saves nothing in fp32, as their masters then stay on the GPU.
CHOICES = {
    **{f"stage {stage}": (stage, False, False) for stage in range(4)},
    **{f"stage {stage}, offload optimizer": (stage, True, False) for stage in (1, 2, 3)},
    "stage 3, offload both": (3, True, True),
}

ACTIVATIONS_ADVICE = (
    "No stage shards activations. If they take most, use "
    + ", or ".join(
        f"{each.name}, which {each.effect}" for each in sorted((MICRO_BATCHES, RECOMPUTE), key=lambda r: r.cost)
    )
    + "."
)


def listed_settings(fixed: Settings) -> dict[str, Settings]:
    """Return the settings of each of `CHOICES` that training accepts, with what `fixed` names for stage 3."""
    return {
        label: dataclasses.replace(
            fixed,
            stage=stage,
            keep_whole=fixed.keep_whole if stage == 3 else (),
            offload_optimizer=optimizer,
            offload_parameters=weights or (stage == 3 and fixed.offload_parameters),
        )
        for label, (stage, optimizer, weights) in CHOICES.items()
        if not (optimizer and fixed.precision == "64-true")
    }


def next_setting(settings: Settings, ranks: int, *, shards: int, on_host: bool, has_gpu: bool) -> str:
    """The cheapest change that takes model state out of the memory that ran out. `shards` ranks share one copy."""
    wider = f"a {ACROSS_NODES.name} above {shards}" if shards < ranks else None  # More replicas would save nothing.
    if on_host and has_gpu:
        if settings.offload_parameters:
            return f"`offload_parameters=False`, or {wider or 'more nodes'}"
        if settings.offload_optimizer:
            return f"`offload_optimizer=False`, or {wider or 'more nodes'}"
        return "fewer loader workers, or `stage=3` with the networks built in `configure_model`"

    def say(remedy: Remedy, stage: int = 0, name: str | None = None) -> str:
        first = f"{STAGES[stage].name} with " * (settings.stage < stage)
        return f"{first}{name or remedy.name}, which {remedy.effect}"

    if shards > 1 and settings.stage < 3:
        return say(STAGES[settings.stage + 1])
    if shards > 1 and settings.keep_whole:
        return f"leaving out `keep_whole`, which holds {', '.join(settings.keep_whole)} whole on every rank"
    if wider:
        return say(ACROSS_NODES, 1, wider)
    if not on_host and not settings.offload_optimizer:
        return say(OFFLOAD_OPTIMIZER, 2)
    if not on_host and settings.offload_parameters is not True:
        return say(OFFLOAD_PARAMETERS, 3)
    more = "more nodes" if on_host else "more GPUs"
    if settings.shard_size is not None:
        more += " with a larger `shard_size`"
    return (
        more
        if settings.precision in ("bf16-true", "16-true")
        else f'{more}, or `precision="bf16-true"`, which halves the weights'
    )
