"""This module gets errors from a remote worker to the launcher, where all that arrives is the text of a traceback."""

import json
import re

from recordmill.schemas import errors
from recordmill.schemas.errors import InputError, RecordmillError, SpecError, TypesChanged

_PLACE = "recordmill place: "
_RAISED = re.compile(rf"recordmill\.[\w.]+\.(\w+): (.*?)\n(?:{_PLACE}([^\n]*)|\n(?=During|The above)|\s*\Z)", re.DOTALL)


def note_place(error: RecordmillError) -> None:
    """Make the traceback show where in the spec or the input an error arose."""
    place = {key: value for key in ("at", "position") if (value := getattr(error, key, None)) is not None}
    if place and not any(note.startswith(_PLACE) for note in getattr(error, "__notes__", ())):
        error.add_note(_PLACE + json.dumps(place, default=int))


def recover(text: str) -> RecordmillError | None:
    """Return the last of our errors that a runner's message shows, or None if it shows none."""
    found = _RAISED.findall(text + "\n")
    if not found:
        return None
    name, message, note = found[-1]
    place = json.JSONDecoder().raw_decode(note)[0] if note else {}
    if "at" in place:
        return SpecError(message, tuple(place["at"]))
    if "position" in place:
        return (TypesChanged if name == TypesChanged.__name__ else InputError)(message, place["position"])
    return getattr(errors, name, RecordmillError)(message)
