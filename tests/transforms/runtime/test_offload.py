"""Starting a helper process early, and sharing the cores with a library's threads."""

import threading

from recordmill.transforms.runtime import offload


def test_a_helper_that_was_started_early_takes_the_next_call(monkeypatch):
    monkeypatch.setattr(offload, "_pool", pool := offload._Pool())
    offload.start_helper("colorsys")
    offload.start_helper("wave")
    assert offload.call_in_helper(eval, "{'colorsys', 'wave'} & set(__import__('sys').modules)") == {"colorsys"}
    pool.stop_idle()
    offload.start_helper("no_such_module")
    assert offload.call_in_helper(abs, -1) == 1
    pool.stop_idle()


def test_a_library_has_its_share_of_threads_only_during_a_build():
    limits = [8]

    def use_library():
        offload.share_cores(lambda: limits[-1], limits.append)

    use_library()
    assert limits == [8]
    with offload.helper_processes():
        use_library()
        use_library()
        (other := threading.Thread(target=use_library)).start()
        other.join()
    assert limits == [8, 8, 4, 8]
