#!/bin/bash
# A linear probe, or fine-tuning with one.
#
#   sbatch --gpus-per-node=1 slurm/linear_probe.sbatch --config esc50 --pretrained RUN

#SBATCH --job-name=probe
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

source "$("${PYTHON:-python}" -m training.distributed.job_script)/job.sh" || exit 2
with_torchrun training.linear_probe "$@"
