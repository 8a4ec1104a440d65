"""The thread that completes saves."""

import threading
import weakref

from trainkeep.api.background import Background


def test_what_a_chore_holds_is_freed_before_the_chore_counts_as_done():
    thread, go, was_done = Background("test"), threading.Event(), []
    thread.submit(go.wait)

    def chore():
        pass

    future = thread.submit(chore)
    weakref.finalize(chore, lambda: was_done.append(future.done()))
    del chore
    go.set()
    thread.drain()
    thread.stop()

    assert was_done == [False]
