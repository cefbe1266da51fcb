"""Limiting how much of a pickle is loaded.

A pickle can only be loaded whole. Its opcodes show whether that is quick, and where a list in it could be cut short.
"""

import io
import pickle
import pickletools
from collections.abc import Sequence
from contextlib import suppress

from recordmill.pipeline.draft.document import Draft
from recordmill.pipeline.draft.sample import MAX_LOCAL_FILES
from recordmill.transforms.sources.input_files import InputFile
from recordmill.transforms.storage import read_budget
from recordmill.transforms.storage.streams import compression_of, open_input

SMALL_BYTES = 16 << 20
"""Pickles are loaded up to this total size, whatever they hold."""
MAX_BYTES, MAX_OPCODES = 128 << 20, 1_000_000
"""A larger pickle is loaded if it is within both limits, as one that holds arrays or long texts is."""


def loadable_files(draft: Draft, files: Sequence[InputFile]) -> Sequence[InputFile]:
    """Return the leading files that load quickly. If the first is too large, readers get a truncated copy of it."""
    budget = read_budget.current()
    if budget is None:
        return files
    room, files = SMALL_BYTES, files[:MAX_LOCAL_FILES]
    for count, file in enumerate(files):
        with open_input(file.path) as stream:
            size = len(stream.read(room + 1))
        if size > room and any(earlier.size for earlier in files[:count]):
            return files[:count]
        if size > room:
            break
        room -= size
    else:
        return files
    with open_input(file.path) as stream:
        content = stream.read(MAX_BYTES // read_budget.CODEC_COSTS.get(compression_of(file.path) or "", 1) + 1)
        is_all = not stream.read(1)
    head, is_walked = _truncate(content)
    if is_all and is_walked:
        return files[: count + 1]
    if not head:
        raise read_budget.BudgetExceeded("it is a large pickle whose data can only be loaded whole")
    budget.heads[file.path] = head
    draft.warnings.append(
        f"Only the start of {file.name} was loaded. Other lists or dumps that follow may be left out, or may stop the "
        "build until `columns` or `at` is set; init --whole loads it all."
    )
    return files[: count + 1]


def _truncate(content: bytes) -> tuple[bytes, bool]:
    """Return a valid pickle of the first dumps, or of a list's first items, and whether every opcode was examined.

    A list's items are appended in batches. The list can be cut after any batch that leaves it alone on the stack.
    """
    stream, stack = io.BytesIO(content), list[object]()
    frames: list[int] = []
    end, ending, left = 0, b"", MAX_OPCODES
    with suppress(ValueError, IndexError):  # The content is cut short or damaged.
        while left and stream.tell() < len(content):
            for opcode, _, start in pickletools.genops(stream):
                before = opcode.stack_before
                if pickletools.markobject in before:
                    while stack.pop() is not pickletools.markobject:
                        pass
                    before = before[: before.index(pickletools.markobject)]
                del stack[len(stack) - len(before) :]
                stack += opcode.stack_after
                if opcode.name == "FRAME":
                    frames.append(start or 0)
                elif opcode.name == "STOP":
                    end, ending = stream.tell(), b""
                elif opcode.name in ("APPEND", "APPENDS") and len(stack) == 1 and (ending or not end):
                    end, ending = stream.tell(), pickle.STOP
                if not (left := left - 1):
                    break
    # A frame states its length, which the cut would make wrong. Frames are optional, so all their headers are removed.
    starts = [start for start in frames if start < end]
    pieces = zip([0, *(start + 9 for start in starts)], [*starts, end], strict=True)
    return b"".join(content[start:stop] for start, stop in pieces) + ending, bool(left)
