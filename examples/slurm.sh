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
# Five minutes before the time limit this script is told, has the run save, and requeues the job.
#SBATCH --signal=B:USR1@300
set -euo pipefail

# Where the machines share the submitting folder, one of them tokenizes for all.
export PACELINE_CACHE=${PACELINE_CACHE:-$SLURM_SUBMIT_DIR/paceline-cache}

# The same command starts a run and resumes it. Each task sees all its machine's GPUs, so that NCCL
# can use the links between them, and takes the one with its own number.
srun --kill-on-bad-exit paceline train "$@" &
run=$!

out_of_time=false
trap 'out_of_time=true; kill -USR1 "$run"' USR1
status=0
wait "$run" || status=$?
if $out_of_time; then
    # The signal has cut the first wait short. A run that fails is not requeued.
    wait "$run"
    exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
