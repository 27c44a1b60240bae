#!/bin/bash
# Sound event detection, of one model or of every checkpoint of a run.
#
#   sbatch --gpus-per-node=1 slurm/detection.sbatch --pretrained RUN --val-data events.tsv --output DIR

#SBATCH --job-name=detection
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

source "$("${PYTHON:-python}" -m training.distributed.job_script)/job.sh" || exit 2
# Checkpoints that --output has a result for are not scored again, but one that outlasts the time
# limit would be started over for ever.
MAX_REQUEUES=${MAX_REQUEUES:-5}
with_torchrun training.detection "$@"
