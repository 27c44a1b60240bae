#!/bin/bash
# Like train.sbatch, with Horovod to exchange the gradients. build_horovod.sh installs it.
# torchrun still starts the ranks, since horovodrun needs ssh and gives them no time to save.
#
#   sbatch --nodes=2 --gpus-per-node=8 --cpus-per-task=64 slurm/horovod.sbatch --config ...

#SBATCH --job-name=clap
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

source "$("${PYTHON:-python}" -m training.distributed.job_script)/job.sh" || exit 2
with_torchrun training.main --parallel horovod "$@"
