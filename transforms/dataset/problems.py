"""Word the one message that tells all the checks that a build failed against the current version."""

import posixpath
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from recordmill.schemas.errors import CheckError
from recordmill.transforms.dataset.baseline import Baseline

_SHOWN = 20


@dataclass(frozen=True)
class Problem:
    text: str
    setting: str
    """The KEY=VALUE with which `--set` accepts it."""

    @classmethod
    def unchecked(cls, subject: str, file: str, setting: str) -> "Problem":
        return cls(f"{subject} cannot be compared, because its {file} is missing or damaged", setting)


def refuse(old: Baseline, problems: Iterable[Problem]) -> None:
    """Raise `CheckError` if there are any problems."""
    if found := list(problems):
        texts = list(dict.fromkeys(problem.text for problem in found))
        flags = " ".join(dict.fromkeys(f"--set {problem.setting}" for problem in found))
        raise CheckError(
            f"against the current version, {posixpath.basename(old.folder)}:{listed(texts)}\n"
            f"Nothing was published. To accept this for one build, add {flags}"
        )


def listed(lines: Sequence[str]) -> str:
    shown = "".join(f"\n  {line}" for line in lines[:_SHOWN])
    return shown + (f"\n  and {len(lines) - _SHOWN} more" if len(lines) > _SHOWN else "")
