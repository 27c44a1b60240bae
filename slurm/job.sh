# shellcheck shell=bash
# What the job scripts share. They source this, then call with_torchrun.
#
#   PYTHON        the interpreter that has open_clap [python]
#   PROCESSES     ranks on each node [its GPUs; with none, --ntasks-per-node]
#   MAX_RESTARTS  how often torchrun resumes after a crash or a hang [0]
#   MAX_REQUEUES  how often the job goes back into the queue [1000]
#   SAVE_SECONDS  how long the ranks have to save [100]; keep it below the time in --signal.
#                 After scancel or a pre-emption, SLURM allows only its KillWait [30]
#   OPEN_CLAP_AUDIO_CACHE  where each node keeps decoded audio [a folder on its own disk]

PYTHON=${PYTHON:-python}
SAVE_SECONDS=${SAVE_SECONDS:-100}

# One task of an array has the array's id, by which scontrol would show or requeue them all.
JOB=$SLURM_JOB_ID
[[ ${SLURM_ARRAY_JOB_ID-} != "$JOB" ]] || JOB+=_$SLURM_ARRAY_TASK_ID
# A job that was submitted from within a step inherits that step's nodes and tasks.
unset "${!SLURM_STEP_@}"

# A requeued job keeps its id, and so finds its run.
export OPEN_CLAP_RUN_NAME=${SLURM_JOB_NAME//\//-}-$SLURM_JOB_ID
# Created empty to ask the ranks to stop. They write to it once they have, also after a signal.
export OPEN_CLAP_STOP_FILE=$PWD/.open_clap-$SLURM_JOB_ID.stop
# By default this is in /tmp, where the next node would not find it.
export TORCHINDUCTOR_CACHE_DIR=${TORCHINDUCTOR_CACHE_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/open_clap/compiled}
# Or torchrun would kill the ranks 30 s after a signal, however long SLURM waits.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-$SAVE_SECONDS}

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
        echo "Requeuing job $JOB" >&2
        scontrol requeue "$JOB" && exit 0
    fi
    echo "Job $JOB ends before its work is done" >&2
    exit 1
}

# Print how many GPUs the job has on all its nodes. No variable says, if they differ in number.
job_gpus() {
    # The line is like JOB_GRES=gpu:a100:4,gpu:h100:2,nic:1.
    scontrol --details show job "$JOB" | sed -n 's/^ *JOB_GRES=//p' | tr , '\n' |
        awk -F: '$1 == "gpu" { gpus += $NF } END { print gpus + 0 }'
}

# Run a module and its flags under one torchrun on each node.
with_torchrun() {
    local endpoint gpus tasks processes='' resources=(--whole --cpu-bind=none)
    endpoint=$("$PYTHON" -m training.distributed.job_script endpoint) || exit 2
    # A node's one task must get all that the job has there. srun would read the job's requests for
    # each task from these variables, and give it one task's share or refuse to start.
    unset "${!SLURM_GPUS_PER_@}" "${!SLURM_NTASKS_PER_@}" SLURM_{GPU,TRES}_BIND SLURM_TRES_PER_TASK \
        SLURM_CPUS_PER_{TASK,GPU} SRUN_CPUS_PER_TASK
    # A step that names no GPUs inherits those requests too.
    gpus=$(job_gpus)
    ((gpus == 0)) || resources+=(--gpus="$gpus")
    tasks=$((${SLURM_NTASKS:-1} / SLURM_JOB_NUM_NODES))
    [[ -z ${PROCESSES-} ]] || processes=$((PROCESSES > 0 ? PROCESSES : 1))
    # Each node runs this, with its own count of GPUs.
    # shellcheck disable=SC2016
    local torchrun='exec "$0" -m torch.distributed.run \
        --nproc-per-node="${1:-${SLURM_GPUS_ON_NODE:-$2}}" "${@:3}"'
    # torchrun exits with 1 after a signal, when other nodes may still be saving.
    supervise srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" \
        --ntasks-per-node=1 "${resources[@]}" --export=ALL \
        --kill-on-bad-exit=0 --wait="$SAVE_SECONDS" \
        "$BASH" -c "$torchrun" "$PYTHON" "$processes" $((tasks > 0 ? tasks : 1)) \
        --nnodes="$SLURM_JOB_NUM_NODES" \
        --rdzv-backend=c10d --rdzv-endpoint="$endpoint" --rdzv-id="$SLURM_JOB_ID" \
        --max-restarts="${MAX_RESTARTS:-0}" --signals-to-handle=SIGTERM,SIGINT,SIGUSR1 \
        -m "$1" -- "${@:2}"
}
