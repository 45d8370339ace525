#!/usr/bin/env bash
# Reads NNODES, NODE_RANK, MASTER_ADDR, PORT and PYTHON.
set -e
: "${2:?usage: dist_train.sh CONFIG PROCESSES [train.py arguments]}"
source "$(dirname "$0")/launch.sh"
launch train.py "$2" "$1" "${@:3}"
