"""The rules for adding phases to a program."""

import pytest

from recordmill.transforms.engine.phases import Program


@pytest.mark.parametrize("channel", ["main", "side"])
def test_a_channel_cannot_be_written_once_it_has_been_read(channel):
    program = Program()
    program.flat_map("reader", list, "main", sides=["side"])
    with pytest.raises(ValueError, match=f"'writer' writes to '{channel}', which 'reader' has already read"):
        program.flat_map("writer", list, "other", to=channel)
