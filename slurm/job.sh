# shellcheck shell=bash
# What the job scripts share. They source this, then call with_torchrun.
#
#   PYTHON        the interpreter that has open_clap [python]
#   PROCESSES     ranks on each node [its GPUs; with none, --ntasks-per-node]
#   MAX_RESTARTS  how often torchrun resumes after a crash or a hang [0]
#   MAX_REQUEUES  how often the job goes back into the queue [1000]
#   SAVE_SECONDS  how long the ranks have to save [240]; keep it below the time in --signal

PYTHON=${PYTHON:-python}
PROCESSES=${PROCESSES:-${SLURM_GPUS_ON_NODE:-$((${SLURM_NTASKS:-1} / SLURM_JOB_NUM_NODES))}}
PROCESSES=$((PROCESSES > 0 ? PROCESSES : 1))
SAVE_SECONDS=${SAVE_SECONDS:-240}

# A requeued job keeps its id, and so finds its run.
export OPEN_CLAP_RUN_NAME=${SLURM_JOB_NAME//\//-}-$SLURM_JOB_ID
# Created here to ask the ranks to stop, or by them when they have stopped on a signal.
export OPEN_CLAP_STOP_FILE=$PWD/.open_clap-$SLURM_JOB_ID.stop
# By default this is in /tmp, where the next node would not find it.
export TORCHINDUCTOR_CACHE_DIR=${TORCHINDUCTOR_CACHE_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/open_clap/compiled}

# Run a command, have it save when SLURM warns of the time limit, and then requeue the job.
supervise() {
    local step status cancelled=
    rm -f "$OPEN_CLAP_STOP_FILE"
    trap 'touch "$OPEN_CLAP_STOP_FILE"' USR1
    # The ranks get this one themselves. If it is a pre-emption, SLURM does the requeuing.
    trap 'cancelled=yes' TERM
    "$@" &
    step=$!
    while kill -0 "$step" 2>/dev/null && [[ ! -e $OPEN_CLAP_STOP_FILE ]]; do sleep 1; done
    # A job that is still starting has nothing to save, and does not stop by itself.
    local deadline=$((SECONDS + SAVE_SECONDS))
    while kill -0 "$step" 2>/dev/null && ((SECONDS < deadline)); do sleep 1; done

    if [[ -e $OPEN_CLAP_STOP_FILE ]]; then
        rm -f "$OPEN_CLAP_STOP_FILE"
        if [[ -z $cancelled ]] && ((${SLURM_RESTART_COUNT:-0} < ${MAX_REQUEUES:-1000})); then
            echo "Requeuing job $SLURM_JOB_ID" >&2
            scontrol requeue "$SLURM_JOB_ID" && exit 0
        fi
        echo "Job $SLURM_JOB_ID ends before its work is done" >&2
        exit 1
    fi
    wait "$step"
    status=$?
    exit "$status"
}

# Run a module and its flags under one torchrun on each node.
with_torchrun() {
    local endpoint
    endpoint=$("$PYTHON" -m training.distributed.job_script endpoint) || exit 2
    supervise srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" \
        --ntasks-per-node=1 --whole --kill-on-bad-exit=0 \
        "$PYTHON" -m torch.distributed.run \
        --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="$PROCESSES" \
        --rdzv-backend=c10d --rdzv-endpoint="$endpoint" --rdzv-id="$SLURM_JOB_ID" \
        --max-restarts="${MAX_RESTARTS:-0}" --signals-to-handle=SIGTERM,SIGINT,SIGUSR1 \
        -m "$1" -- "${@:2}"
}
