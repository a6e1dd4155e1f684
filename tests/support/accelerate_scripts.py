"""A GAN script as users of accelerate write it. Run as a program, it compares itself with plain torch."""

import accelerate
import pytest
import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState
from adapted_gans import GAN, MAX_NORM, MAX_VALUE, MICRO_BATCHES, assert_same_gan, trained_in_plain_torch, windows
from parity import SMALL, assert_same

import gan_zero


def reset():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture(autouse=True, scope="module")
def forget_accelerate(ranks):
    """Its state is shared by the whole process, and the ranks go on to other tests."""
    yield
    for pool in ranks._pools.values():
        if pool._processes:
            pool.run(reset)


def make(stage, **options):
    """`stage="stock"` gives accelerate's own. An option that is `None` is left out."""
    reset()
    options = {"cpu": True, "gradient_accumulation_steps": MICRO_BATCHES} | options
    options = {name: value for name, value in options.items() if value is not None or name == "deepspeed_config"}
    if stage == "stock":
        return accelerate.Accelerator(**options)
    return gan_zero.Accelerator(stage=stage, **{"deepspeed_config": SMALL} | options)


def prepared(accelerator, calls=("g opt_g d opt_d teacher",), gan=None):
    gan = gan or GAN()
    for names in map(str.split, calls):
        if "teacher" in names and not isinstance(accelerator, gan_zero.Accelerator):
            names.remove("teacher")  # On the CPU, stock accelerate can't wrap a frozen model.
            accelerator.prepare_model(gan.teacher, evaluation_mode=True)
        results = accelerator.prepare(None, *(getattr(gan, name) for name in names))
        vars(gan).update(zip(names, results[1:] if names else (), strict=True))
    return gan


def train(accelerator, gan, first=0, last=3, *, penalty=True, after_step=lambda: None):
    norms = []
    for real, z in (batch for window in windows(first, last, accelerator.device) for batch in window):
        with accelerator.accumulate(gan.g, gan.d):
            accelerator.backward(gan.d_loss(real, z, penalty))
            if accelerator.sync_gradients:
                accelerator.clip_grad_value_(gan.d.parameters(), MAX_VALUE)
            gan.opt_d.step()
            gan.opt_d.zero_grad()
            accelerator.backward(gan.g_loss(z))
            if accelerator.sync_gradients:
                norms.append(accelerator.clip_grad_norm_(gan.g.parameters(), MAX_NORM))
            gan.opt_g.step()
            after_step()
            gan.opt_g.zero_grad()
            gan.opt_d.zero_grad()
    return norms


def check(accelerator, *calls):
    gan = prepared(accelerator, *calls)
    norms = train(accelerator, gan)
    plain, plain_norms = trained_in_plain_torch(accelerator.device)
    assert_same(norms, plain_norms)
    assert_same_gan(gan, plain)
    return gan


if __name__ == "__main__":
    launched = gan_zero.Accelerator(cpu=True)
    sharded = check(launched)
    assert "Sharded" in repr(sharded.g[0].weight) and dist.get_world_size() == 2
    launched.save_state("saved")
    launched.print("as in plain torch")
    launched.end_training()
