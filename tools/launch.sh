# Shared by the launch scripts: finds Python, and starts a tool in several processes.
TOOLS=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# The environment that make built, unless the user has chosen one that holds mmengine.
if [ -z "${PYTHON:-}" ]; then
    PYTHON=python
    if [ -x "$TOOLS/../.venv/bin/python" ] && ! python -c 'import mmengine' 2>/dev/null; then
        PYTHON="$TOOLS/../.venv/bin/python"
    fi
fi

# launch TOOL PROCESSES ARGS...
launch() {
    exec "$PYTHON" -m mmpolyp.cli.launch \
        --nnodes="${NNODES:-1}" --node_rank="${NODE_RANK:-0}" --nproc_per_node="$2" \
        --master_addr="${MASTER_ADDR:-127.0.0.1}" --master_port="${PORT:-29500}" \
        -- "$TOOLS/$1" "${@:3}" --launcher pytorch
}
