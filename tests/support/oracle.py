"""transformers as the reference for the tokenizers.

It needs another version of `tokenizers`, so it runs in a separate process.
`run_tests.sh` installs the packages of oracle.txt into .venv/oracle. $RECORDMILL_TEST_ORACLE names another folder.
"""

import contextlib
import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

_SERVER = """
import datetime, functools, json, sys, types
import transformers.utils.chat_template_utils

transformers.utils.chat_template_utils.datetime = types.SimpleNamespace(now=lambda: datetime.datetime(2026, 1, 31))

def attempt(function, *arguments, **keywords):
    try:
        return function(*arguments, **keywords)
    except Exception:
        return None

@functools.cache
def load(model, settings):
    settings = json.loads(settings)
    return getattr(transformers, settings.pop("loader", "AutoTokenizer")).from_pretrained(model, **settings)

for line in sys.stdin:
    model, settings, expression, rows = json.loads(line)
    names = {"tokenizer": load(model, json.dumps(settings)), "attempt": attempt}
    code = compile(expression, "expression", "eval")
    print(json.dumps([eval(code, names | {"row": row}) for row in rows]), flush=True)
"""


@functools.cache
def _hub_problem(model):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(model, "tokenizer.json")
    except Exception as error:
        return f"the Hugging Face hub does not serve {model}: {type(error).__name__}"
    return None


def from_hub(model):
    """Return the options of a vocabulary with this model's tokenizer, or skip the test if it is unavailable."""
    if problem := _hub_problem(model):
        pytest.skip(problem)
    return {"tokenizer": {"huggingface": model}}


def oracle_folder():
    return Path(os.environ.get("RECORDMILL_TEST_ORACLE", Path(sys.prefix) / "oracle"))


@contextlib.contextmanager
def transformers_process():
    """Yield a function that evaluates an expression of `tokenizer` and `row` for each of some rows.

    `attempt` calls a function there, and returns None if that fails. The date is 2026-01-31.
    """
    folder = oracle_folder()
    if not (folder / "transformers").is_dir():
        pytest.skip(f"transformers is not in {folder}; run_tests.sh installs it there")
    environment = os.environ | {"PYTHONPATH": str(folder), "TRANSFORMERS_VERBOSITY": "error"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-P", "-c", _SERVER], env=environment, text=True, **pipes) as process:

        def evaluate(model, expression, rows, **settings):
            print(json.dumps([str(model), settings, expression, rows]), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield evaluate
