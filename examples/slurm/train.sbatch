#!/bin/bash
# Two nodes of four GPUs. From the directory that holds train.py:
#
#   sbatch train.sbatch                              # as set below
#   sbatch --nodes=1 train.sbatch --stage 3          # the same run, resumed on one node
#
#SBATCH --job-name=gan
#SBATCH --nodes=2
# One task for each GPU. Every task must see all of its node's GPUs, so don't use --gpus-per-task.
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
# Five minutes before the limit, Lightning saves and requeues the job.
#SBATCH --signal=SIGUSR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

set -euo pipefail

export OMP_NUM_THREADS="${SLURM_CPUS_PER_TASK:-1}"
# If a node has several networks, name the one that reaches the others.
# export NCCL_SOCKET_IFNAME=ib0

# --outdir must be on a file system that all nodes share. Once a task has ended, the others get 30 s to say why,
# so if rank 0 has long work after `fit`, have the others wait for it in `trainer.strategy.barrier()`.
# Some versions of SLURM don't hand the job's --cpus-per-task down to srun.
srun --wait=30 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    python train.py --nodes "$SLURM_NNODES" --devices "$SLURM_NTASKS_PER_NODE" --outdir runs/gan "$@"
