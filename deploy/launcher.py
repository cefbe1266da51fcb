"""The Flex Template's program: `recordmill build`, with the template's parameters as its arguments.

Dataflow passes each parameter as --NAME=VALUE, adds Beam's flags and --template_location, and starts the job once this
has exited. So the build only stages its graph, whose last step publishes.
"""

import argparse
import json
import sys

from recordmill.pipeline.__main__ import main


def build_arguments(arguments: list[str]) -> list[str]:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--spec", required=True)
    parser.add_argument("--force", choices=["true", "false"], default="false")
    parser.add_argument("--settings", type=json.loads, default={})
    ours, others = parser.parse_known_args(arguments)
    if not isinstance(ours.settings, dict):
        parser.error('--settings takes a JSON object, such as {"checks.max_shrink": 1}')
    settings = [f"--set={key}={json.dumps(value, ensure_ascii=False)}" for key, value in ours.settings.items()]
    return ["build", ours.spec, *settings, *(["--force"] if ours.force == "true" else []), *others]


if __name__ == "__main__":
    sys.argv[1:] = build_arguments(sys.argv[1:])
    main()
