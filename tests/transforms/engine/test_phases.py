import pytest

from recordmill.transforms.engine.in_process import run_in_process
from recordmill.transforms.engine.phases import Delivery, Program
from support.programs import EXPECTED, sample_program


def test_the_in_process_engine_runs_a_program_and_leaves_it_as_it_was(tmp_path):
    program = sample_program(tmp_path / "report")
    for _ in range(2):
        assert set(run_in_process(program)) == {"unread"}
        assert (tmp_path / "report").read_text() == EXPECTED


def test_keyed_elements_run_in_the_order_of_their_keys():
    program = Program()
    letters = program.seed("letters", [((1, 0), "c"), ((0, 5), "b"), ((0, 2), "a")])
    program.flat_map("seen", lambda pair: pair[1], letters, Delivery.SPREAD)
    assert run_in_process(program)["seen"] == ["a", "b", "c"]


@pytest.mark.parametrize("channel", ["main", "side"])
def test_a_channel_cannot_be_written_once_it_has_been_read(channel):
    program = Program()
    program.flat_map("reader", list, "main", sides=["side"])
    with pytest.raises(ValueError, match=f"'writer' writes to '{channel}', which 'reader' has already read"):
        program.flat_map("writer", list, "other", to=channel)
