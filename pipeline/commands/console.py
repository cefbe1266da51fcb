"""Text for the terminal. Data never reaches it with its control characters raw."""

import sys

from recordmill.schemas.errors import printable


def say(text: str = "") -> None:
    """Print a result."""
    print(printable(text))


def warn(text: str, kind: str = "warning") -> None:
    print(f"{kind}: {printable(text)}", file=sys.stderr)
