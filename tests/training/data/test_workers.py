import gc
import weakref

import pytest
import torch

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


def product(_):
    return torch.tensor([[1.001]]) @ torch.tensor([[1.0]])


@pytest.mark.parametrize("workers", [0, 1])
def test_reading_is_in_float32_under_the_models_autocast(workers):
    with torch.autocast("cpu", torch.bfloat16):
        (found,) = in_workers(product, [0], workers)
        assert product(0).item() == 1
    assert found.item() == pytest.approx(1.001, abs=1e-6)
