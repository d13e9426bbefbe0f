#!/usr/bin/env bash
# Trains on several machines with eight GPUs each, one task for each GPU. The degrees in
# [parallel] must multiply to the number of tasks.
#
#   sbatch --nodes 4 examples/slurm.sh RUN.toml [--set KEY=VALUE ...]
#
#SBATCH --job-name=paceline
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Five minutes before the time limit, every rank is asked to save the same step and exit.
#SBATCH --signal=TERM@300
set -euo pipefail

# Where the machines share the submitting folder, one of them tokenizes for all.
export PACELINE_CACHE=${PACELINE_CACHE:-$SLURM_SUBMIT_DIR/paceline-cache}

# The same command starts a run and resumes it. Each task sees all its machine's GPUs, so that NCCL
# can use the links between them, and takes the one with its own number.
srun --kill-on-bad-exit paceline train "$@"
