#!/usr/bin/env bash
# Install what the tests need into .venv, and run them. Arguments go to pytest.
set -euo pipefail
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
source "$ROOT/.ci/environment.sh"
make_environment all,dev

cd "$ROOT"
exec "$PYTHON" -P -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile "$@"
