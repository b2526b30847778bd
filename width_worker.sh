#!/bin/sh
# Train every run of a queue that has not finished. See ./width_worker.sh --help.
set -eu
root=$(dirname "$(readlink -f "$0")")
python="$root/.venv/bin/python"
[ -x "$python" ] || python=python3
if ! "$python" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("setproctitle"))' 2> /dev/null; then
    echo "error: the dependencies are missing; run 'make install' in $root" >&2
    exit 2
fi
PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}" exec "$python" -P -m normlab.sweeps.worker "$@"
