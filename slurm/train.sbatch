#!/bin/bash
# Pretrain on one node or on many, with a rank for each GPU. job.sh lists the options.
#
#   sbatch --gpus-per-node=8 --cpus-per-task=64 --time=12:00:00 slurm/train.sbatch --config ...
#   sbatch --nodes=3 --gpus-per-node=8 --cpus-per-task=64 slurm/train.sbatch --config ...

#SBATCH --job-name=clap
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

source "$("${PYTHON:-python}" -m training.distributed.job_script)/job.sh" || exit 2
with_torchrun training.main "$@"
