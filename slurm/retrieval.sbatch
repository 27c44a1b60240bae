#!/bin/bash
# Retrieval, of one model or of every checkpoint of a run.
#
#   sbatch --gpus-per-node=1 slurm/retrieval.sbatch --pretrained RUN --val-data test.csv --output DIR

#SBATCH --job-name=retrieval
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

source "$("${PYTHON:-python}" -m training.distributed.job_script)/job.sh" || exit 2
# Checkpoints that --output has a result for are not scored again, but one that outlasts the time
# limit would be started over for ever.
MAX_REQUEUES=${MAX_REQUEUES:-5}
with_torchrun training.retrieval "$@"
