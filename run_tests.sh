#!/usr/bin/env bash
# Install what the tests need into .venv, and run them. Arguments go to pytest.
set -euo pipefail
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
source "$ROOT/.ci/environment.sh"
make_environment all,dev

# transformers needs an older tokenizers than recordmill does, so the tests run it from a folder of its own.
oracle="$ROOT/.venv/oracle"
if ! cmp -s "$ROOT/tests/support/oracle.txt" "$oracle/installed.txt"; then
    rm -rf "$oracle"
    "$PYTHON" -m pip install --quiet --disable-pip-version-check --no-deps --target "$oracle" -r "$ROOT/tests/support/oracle.txt" >&2
    cp "$ROOT/tests/support/oracle.txt" "$oracle/installed.txt"
fi

cd "$ROOT"
exec "$PYTHON" -P -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile "$@"
