#!/usr/bin/env bash
# Reads GPUS, GPUS_PER_NODE, CPUS_PER_TASK, SRUN_ARGS, PORT and PYTHON.
set -e
: "${4:?usage: slurm_train.sh PARTITION JOB_NAME CONFIG WORK_DIR [train.py arguments]}"
source "$(dirname "$0")/launch.sh"
GPUS=${GPUS:-8}
GPUS_PER_NODE=${GPUS_PER_NODE:-$((GPUS < 8 ? GPUS : 8))}
# MASTER_PORT is the name that mmengine reads. By default the port is derived from the job's id.
if [ -n "${PORT:-}" ]; then export MASTER_PORT=$PORT; fi
# shellcheck disable=SC2086  # SRUN_ARGS holds several words
exec srun -p "$1" --job-name="$2" --gres="gpu:$GPUS_PER_NODE" --ntasks="$GPUS" \
    --ntasks-per-node="$GPUS_PER_NODE" --cpus-per-task="${CPUS_PER_TASK:-5}" \
    --kill-on-bad-exit=1 ${SRUN_ARGS:-} \
    "$PYTHON" -u "$TOOLS/train.py" "$3" --work-dir="$4" "${@:5}" --launcher=slurm
