"""The in-process engine."""

import threading

import pytest

from recordmill.transforms.engine.in_process import Threads, run_in_process
from recordmill.transforms.engine.phases import Delivery, Program
from support.programs import EXPECTED, sample_program


@pytest.mark.parametrize("threads", [None, 1, 3])
def test_the_in_process_engine_runs_a_program_and_leaves_it_as_it_was(tmp_path, threads):
    program = sample_program(tmp_path / "report")
    for _ in range(2):
        assert set(run_in_process(program, threads and Threads(threads))) == {"unread"}
        assert (tmp_path / "report").read_text() == EXPECTED


def test_an_error_is_raised_only_once_every_thread_has_stopped():
    both, finished = threading.Barrier(2, timeout=60), []

    def work(number):
        if number < 2:
            both.wait()
        if number == 0:
            raise KeyError("first")
        finished.append(sum(range(1_000_000)))
        return ()

    program = Program()
    program.flat_map("work", work, program.create("numbers", range(2)))
    with pytest.raises(KeyError, match="first"):
        run_in_process(program, Threads(2))
    assert len(finished) == 1


def test_keyed_elements_run_in_the_order_of_their_keys():
    program = Program()
    letters = program.create("letters", [((1, 0), "c"), ((0, 5), "b"), ((0, 2), "a")])
    program.flat_map("seen", lambda pair: pair[1], letters, Delivery.SPREAD)
    assert run_in_process(program)["seen"] == ["a", "b", "c"]
