#!/usr/bin/env bash
# With arguments, run `recordmill` from this checkout. Without, build the quickstart example and show the result.
set -euo pipefail
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
source "$ROOT/.ci/environment.sh"
make_environment all

if [ $# -gt 0 ]; then
    exec "$PYTHON" -P -m recordmill.pipeline "$@"
fi

DATASET="$ROOT/output/quickstart"
"$PYTHON" -P -m recordmill.pipeline build "$ROOT/examples/quickstart/spec.yaml" --output "$DATASET"
echo
"$PYTHON" -P -m recordmill.pipeline stats "$DATASET"
echo
echo "The first record, read back by TensorFlow:"
TF_CPP_MIN_LOG_LEVEL=3 TF_ENABLE_ONEDNN_OPTS=0 "$PYTHON" -P - "$DATASET" <<'PYTHON'
import sys

from recordmill.loaders import open_dataset

for name, tensor in next(iter(open_dataset(sys.argv[1]).tf_dataset("train"))).items():
    value = tensor.numpy()
    print(f"  {name}: {value.decode() if isinstance(value, bytes) else value}")
PYTHON
