"""A build leaves the threads of tokenizers 1.x as it found them."""

import os

import pytest
import tokenizers

from recordmill.transforms.runtime.offload import helper_processes
from recordmill.transforms.text.tokenizers_library import Tokenizer
from support.chats import byte_model

pytestmark = pytest.mark.skipif(
    tokenizers.__version__.startswith("0.") or not hasattr(os, "sched_setaffinity"),
    reason="needs tokenizers 1.x and Linux",
)


@pytest.mark.parametrize("chosen", [None, 997])
def test_the_limit_on_threads_is_restored(mill, chosen):
    byte_model(mill)
    tokenizer, cores = Tokenizer((mill.folder / "model/tokenizer.json").read_text()), os.sched_getaffinity(0)
    tokenizers.set_max_threads(chosen)
    try:
        with helper_processes():
            tokenizer.encode(["a"], plain=False)
        os.sched_setaffinity(0, [min(cores)])
        assert tokenizers.get_max_threads() == (chosen or 1)
    finally:
        os.sched_setaffinity(0, cores)
        tokenizers.set_max_threads(None)
