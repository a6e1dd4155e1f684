"""A job under torchrun's agent that loses a rank twice, and resumes: `python restarted_job.py FOLDER FRONT_END...`.

It writes the weights of that job, and those of an unbroken one. The ranks are forked, which saves their imports.
"""

import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import cluster_job as job
import torch
from cluster_processes import free_port
from lightning_fabric import Fabric
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

import gan_zero
from gan_zero import Accelerator, FabricStrategy, GANZero

ITERATIONS, KILLED_AT = 5, 3
PLAYERS = ("discriminator", "generator")


def own_loop(path, before):
    model = job.networks()
    zero = GANZero(model, job.optimizers(model), stage=3)
    for iteration in range(zero.load(path) if path.exists() else 0, ITERATIONS):
        before(iteration)
        for player in PLAYERS:
            with zero.phase(player) as optimizer:
                zero.backward(job.loss(model, player, iteration, int(os.environ["RANK"]), 2))
                optimizer.step()
        zero.save(path, iteration + 1)
    return gan_zero.full_state_dict(model)


def trainer(path, before):
    class Saving(job.GAN):
        def on_train_batch_start(self, *_):
            before(self.global_step)

        def on_train_batch_end(self, *_):
            self.trainer.save_checkpoint(path)

    job.fit(module := Saving(), ITERATIONS, devices=2, ckpt_path=path if path.exists() else None)
    return gan_zero.full_state_dict(module)


def update(model, optimizers, backward, iteration):
    for player in PLAYERS:
        model.zero_grad()
        backward(job.loss(model, player, iteration, int(os.environ["RANK"]), 2))
        optimizers[player].step()


def fabric(path, before):
    (launched := Fabric(accelerator="cpu", devices=2, strategy=FabricStrategy())).launch()
    optimizers = job.optimizers(model := job.networks())
    wrapped, *prepared = launched.setup(model, *optimizers.values())
    optimizers = dict(zip(optimizers, prepared, strict=True))
    state = {"model": wrapped, **optimizers, "iteration": 0}
    if path.exists():
        launched.load(path, state)
    for iteration in range(state["iteration"], ITERATIONS):
        before(iteration)
        update(model, optimizers, launched.backward, iteration)
        launched.save(path, state | {"iteration": iteration + 1})
    return model.state_dict()


def accelerate(path, before):
    accelerator = Accelerator(cpu=True)
    optimizers = job.optimizers(model := job.networks())
    model.register_buffer("iteration", torch.tensor(0))
    model, *prepared = accelerator.prepare(model, *optimizers.values())
    if path.exists():
        accelerator.load_state(path)
    for iteration in range(int(model.iteration), ITERATIONS):
        before(iteration)
        update(model, dict(zip(optimizers, prepared, strict=True)), accelerator.backward, iteration)
        model.iteration += 1
        accelerator.save_state(path)
    return {name: param.detach() for name, param in model.named_parameters()}


def run_rank(front_end, folder, is_broken):
    rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    seen = []

    def before(iteration):
        seen.append(iteration)
        if is_broken and (attempt, rank, iteration) == (0, 1, KILLED_AT):
            os.kill(os.getpid(), signal.SIGKILL)

    if attempt == rank + 1:  # The other rank arrives first, and finds this one's keys from the attempt before.
        time.sleep(1.5)
    if (attempt, rank) == (1, 0):
        os.kill(os.getpid(), signal.SIGKILL)
    weights = front_end(folder / f"{is_broken}.ckpt", before)
    if rank == 0:
        torch.save((attempt, seen, dict(weights)), folder / f"{is_broken}.pt")
    torch.distributed.barrier()


def run_agent(*arguments):
    options = {"rdzv_backend": "static", "rdzv_endpoint": f"127.0.0.1:{free_port()}", "rdzv_configs": {"rank": 0}}
    config = LaunchConfig(1, 1, 2, run_id="job", max_restarts=2, start_method="fork", local_addr="127.0.0.1", **options)
    elastic_launch(config, run_rank)(*arguments)


if __name__ == "__main__":
    for name in sys.argv[2:]:
        (own := Path(sys.argv[1], name)).mkdir()
        for broken in (False, True):
            # In a process of its own, as the threads of an earlier agent's store would not survive a fork.
            (
                agent := multiprocessing.get_context("fork").Process(
                    target=run_agent, args=(globals()[name], own, broken)
                )
            ).start()
            agent.join()
            assert agent.exitcode == 0, name
