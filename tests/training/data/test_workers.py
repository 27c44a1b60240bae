import gc
import weakref

from open_clap.collector import without_collecting
from training.data.workers import in_workers


class Cycle:
    def __init__(self):
        self.itself = self


def test_a_worker_frees_its_own_garbage_and_not_its_parents():
    def what_is_left(_):
        own = weakref.ref(Cycle())
        gc.collect()
        return gc.isenabled(), own() is not None, inherited() is not None

    with without_collecting():
        inherited = weakref.ref(Cycle())
        found = in_workers(what_is_left, [0], 1, multiprocessing_context="fork")
        assert [*found] == [(True, False, True)]
