#!/usr/bin/env bash
# Reads NNODES, NODE_RANK, MASTER_ADDR, PORT and PYTHON.
set -e
: "${3:?usage: dist_test.sh CONFIG CHECKPOINT PROCESSES [test.py arguments]}"
source "$(dirname "$0")/launch.sh"
launch test.py "$3" "$1" "$2" "${@:4}"
