"""The tutorials, each run from top to bottom as a reader would run it.

A `yaml` block is saved under the last file name before it. `sh` and `python` blocks are run, and each line of a `text`
block must be in what the block before it printed. A command that is meant to fail says so in a comment.
"""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from support.example_builds import EXAMPLES

TUTORIALS = sorted((EXAMPLES.parent / "docs" / "tutorials").glob("*.md"))
COMMAND = f'recordmill() {{ {shlex.quote(sys.executable)} -P -m recordmill.pipeline "$@"; }}'


def run_shell(script, folder_file):
    """Run a block, change to its final working folder (passed back in `folder_file`), and return its output."""
    failing = re.search(r"# This exits with status (\d+)\.\n\Z", script)
    setup = f"set -e; exec 2>&1; {COMMAND}; trap 'pwd > \"$FOLDER_FILE\"' EXIT\n"
    environment = os.environ | {"FOLDER_FILE": str(folder_file)}
    done = subprocess.run(["bash", "-c", setup + script], env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == (int(failing[1]) if failing else 0), f"{script}\n{done.stdout}"
    os.chdir(folder_file.read_text().rstrip("\n"))
    return done.stdout


@pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.stem)
def test_a_tutorial_does_what_it_says(page, tmp_path, monkeypatch, capsys):
    (tmp_path / "examples").symlink_to(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    names, printed = {}, ""
    blocks = re.findall(r"(.*?)^```(\w+)\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)
    assert {"sh", "yaml", "text"} <= {kind for _, kind, _ in blocks}
    for prose, kind, content in blocks:
        if kind == "yaml":
            Path(re.findall(r"`(\w+\.yaml)`", prose)[-1]).write_text(content)
        elif kind == "sh":
            printed = run_shell(content, tmp_path / "folder.txt")
        elif kind == "python":
            exec(content, names)
            printed = capsys.readouterr().out
        elif kind == "text":
            for line in content.splitlines():
                assert " ".join(line.split()) in " ".join(printed.split()), printed
