"""A pickle can only be loaded whole. Its opcodes tell whether that is quick, and where a list in it could end early."""

import io
import pickle
import pickletools
from collections.abc import Sequence
from contextlib import suppress

from recordmill.pipeline.draft.sampling import LOCAL_FILES
from recordmill.pipeline.draft.writing import Draft
from recordmill.transforms.sources.parts import InputFile
from recordmill.transforms.storage import glance
from recordmill.transforms.storage.streams import compression_of, open_input

SMALL_BYTES = 16 << 20
"""So many bytes of pickles are loaded whatever they hold."""
MOST_BYTES, MOST_OPCODES = 128 << 20, 1_000_000
"""A larger pickle is loaded if it is within both of these, as one of arrays or of long texts is."""


def loadable_files(draft: Draft, files: Sequence[InputFile]) -> Sequence[InputFile]:
    """Return the first pickles, as far as they load quickly. A large first one may get its head as a stand-in."""
    looking = glance.current()
    if looking is None:
        return files
    room, files = SMALL_BYTES, files[:LOCAL_FILES]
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
        content = stream.read(MOST_BYTES // glance.CODEC_COSTS.get(compression_of(file.path) or "", 1) + 1)
        is_all = not stream.read(1)
    head, is_walked = _head(content)
    if is_all and is_walked:
        return files[: count + 1]
    if not head:
        raise glance.TooMuch("it is a large pickle whose data can only be loaded whole")
    looking.heads[file.path] = head
    draft.warnings.append(
        f"Only the start of {file.name} was loaded. Other lists or dumps that follow may be left out, or may stop the "
        "build until `columns` or `at` is set; init --whole loads it all."
    )
    return files[: count + 1]


def _head(content: bytes) -> tuple[bytes, bool]:
    """Return a pickle of the first dumps, or of the first items of a list, and whether the walk came to the end.

    A list gets its items in batches, and may end wherever it is alone on the stack after one.
    """
    stream, stack = io.BytesIO(content), list[object]()
    frames: list[int] = []
    end, ending, left = 0, b"", MOST_OPCODES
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
    # A frame states its length, which the cut would make wrong. Frames are optional, so all are left out.
    starts = [start for start in frames if start < end]
    pieces = zip([0, *(start + 9 for start in starts)], [*starts, end], strict=True)
    return b"".join(content[start:stop] for start, stop in pieces) + ending, bool(left)
