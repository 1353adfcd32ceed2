#!/bin/bash
# Each array task trains one run of a sweep. `qfleet sweep FILE --dry-run` lists the indices, cores and memory.
#   sbatch --array=0-3 deploy/slurm.sbatch deploy/sweeps/laptop.yaml [key=value ...]
# Submit it from a shell that has qfleet on PATH. Submitting again skips finished runs and resumes the others.
#SBATCH --job-name=qfleet
#SBATCH --nodes=1
#SBATCH --requeue
# Five minutes before the time limit, the run writes a checkpoint and stops.
#SBATCH --signal=B:TERM@300
# EDIT these four values.
#SBATCH --cpus-per-task=16
#SBATCH --mem=32G
#SBATCH --gpus=1
#SBATCH --time=24:00:00
set -euo pipefail
exec qfleet sweep "$@" --index "$SLURM_ARRAY_TASK_ID"
