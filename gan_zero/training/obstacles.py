"""Which runs `cuda_graph` can serve. The answer is the same on a CPU, so a dry run there tells."""

from torch import nn

from gan_zero.schedule import Schedule
from gan_zero.schedule.errors import fault

# A circumstance, and what to do about it.
Obstacle = tuple[str, str]
SYNCHRONISED: Obstacle = (
    "with synchronised batch norm, whose collectives would be inside the graph",
    "Use plain batch norm",
)
_STAGE_3 = "at stage 3, which gathers and frees weights from Python in the middle of a pass", "Use stage 0, 1 or 2"


def check_cuda_graph(
    schedule: Schedule, model: nn.Module, stage: int | None, ranks: int, to_graphs: Obstacle | None = None
) -> None:
    """Raise if a phase has `cuda_graph` where it can't work. `to_graphs` is an obstacle that the framework knows of."""
    if ranks > 1 and any(type(module) is nn.SyncBatchNorm for module in model.modules()):
        to_graphs = to_graphs or SYNCHRONISED
    for phase in schedule.phases:
        if phase.cuda_graph and (obstacle := _STAGE_3 if stage == 3 else to_graphs):
            problem = f'phase "{phase.name}" can\'t use `cuda_graph` {obstacle[0]}.'
            raise fault(phase.where, problem, f"{obstacle[1]}, or remove `cuda_graph`.")
