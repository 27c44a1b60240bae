# shellcheck shell=bash
# What the job scripts share. They source this, then call with_torchrun.
#
#   PYTHON        the interpreter that has open_clap [python]
#   PROCESSES     ranks on each node [its GPUs; with none, --ntasks-per-node]
#   MAX_RESTARTS  how often torchrun resumes after a crash or a hang [0]
#   MAX_REQUEUES  how often the job goes back into the queue [1000]
#   SAVE_SECONDS  how long the ranks have to save [100]; keep it below the time in --signal

PYTHON=${PYTHON:-python}
PROCESSES=${PROCESSES:-${SLURM_GPUS_ON_NODE:-$((${SLURM_NTASKS:-1} / SLURM_JOB_NUM_NODES))}}
PROCESSES=$((PROCESSES > 0 ? PROCESSES : 1))
SAVE_SECONDS=${SAVE_SECONDS:-100}

# A requeued job keeps its id, and so finds its run.
export OPEN_CLAP_RUN_NAME=${SLURM_JOB_NAME//\//-}-$SLURM_JOB_ID
# Created empty to ask the ranks to stop. They write to it once they have, also after a signal.
export OPEN_CLAP_STOP_FILE=$PWD/.open_clap-$SLURM_JOB_ID.stop
# By default this is in /tmp, where the next node would not find it.
export TORCHINDUCTOR_CACHE_DIR=${TORCHINDUCTOR_CACHE_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/open_clap/compiled}

# Unlike a plain sleep, this lets a trap run at once.
pause() {
    sleep 0.5 &
    wait $!
}

# Run a command, have it save when SLURM warns of the time limit, and then requeue the job.
supervise() {
    local step deadline cancelled=
    rm -f "$OPEN_CLAP_STOP_FILE"
    trap 'rm -f "$OPEN_CLAP_STOP_FILE"' EXIT
    trap 'touch "$OPEN_CLAP_STOP_FILE"' USR1
    # The ranks get this one themselves. If it is a pre-emption, SLURM does the requeuing.
    trap 'cancelled=yes' TERM
    "$@" &
    step=$!
    while kill -0 "$step" 2>/dev/null && [[ ! -e $OPEN_CLAP_STOP_FILE ]]; do pause; done
    # A job that is still starting has nothing to save, and does not stop by itself.
    deadline=$((SECONDS + SAVE_SECONDS))
    while kill -0 "$step" 2>/dev/null && ((SECONDS < deadline)); do pause; done

    if [[ ! -s $OPEN_CLAP_STOP_FILE ]] && ! kill -0 "$step" 2>/dev/null; then
        wait "$step"
        exit
    fi
    if [[ -z $cancelled ]] && ((${SLURM_RESTART_COUNT:-0} < ${MAX_REQUEUES:-1000})); then
        echo "Requeuing job $SLURM_JOB_ID" >&2
        scontrol requeue "$SLURM_JOB_ID" && exit 0
    fi
    echo "Job $SLURM_JOB_ID ends before its work is done" >&2
    exit 1
}

# Run a module and its flags under one torchrun on each node.
with_torchrun() {
    local endpoint
    endpoint=$("$PYTHON" -m training.distributed.job_script endpoint) || exit 2
    # torchrun exits with 1 after a signal, when other nodes may still be saving.
    supervise srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" \
        --ntasks-per-node=1 --whole --kill-on-bad-exit=0 --wait="$SAVE_SECONDS" \
        "$PYTHON" -m torch.distributed.run \
        --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="$PROCESSES" \
        --rdzv-backend=c10d --rdzv-endpoint="$endpoint" --rdzv-id="$SLURM_JOB_ID" \
        --max-restarts="${MAX_RESTARTS:-0}" --signals-to-handle=SIGTERM,SIGINT,SIGUSR1 \
        -m "$1" -- "${@:2}"
}
