"""A transcript on the terminal. A margin that no text can imitate marks the trained lines, with colour or without."""

import os
import re
import sys
from typing import TYPE_CHECKING

from recordmill.pipeline.commands.console import one_line

if TYPE_CHECKING:
    from recordmill.transforms.text.transcripts import Transcript

_HIGHLIGHT = "\x1b[30;42m{}\x1b[0m"


def say_transcript(transcript: "Transcript") -> None:
    has_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    print(f"  {one_line(f'{transcript.feature} as text ({transcript.summary})')}")
    for stretch in transcript.stretches:
        margin = f"{'trained' * stretch.trained:>11}"
        if stretch.is_remark:
            print(f"{margin} : {one_line(stretch.text)}")
            continue
        for line in map(one_line, re.findall(r"[^\n]*\n|[^\n]+", stretch.text)):
            print(f"{margin} | {_HIGHLIGHT.format(line) if stretch.trained and has_colour else line}")
