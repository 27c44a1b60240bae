from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from training.data.order import Order


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 4), st.integers(1, 5), st.integers(0, 40), st.integers(0, 30))
def test_ranks_slice_one_stream_from_any_step(ranks, share, extra, start):
    order = Order(sizes=[ranks * share + extra], global_batch_size=ranks * share, seed=1)
    shares = zip(*(order.batches(range(start, 40), r, ranks) for r in range(ranks)), strict=True)
    joined = [[slot for share in step for slot in share] for step in shares]
    assert joined == list(order.batches(range(40)))[start:]


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.integers(1, 30), min_size=1, max_size=4),
    st.data(),
    st.none() | st.integers(1, 9),
    st.booleans(),
)
def test_any_sources_fill_every_batch_and_all_their_clips_are_reached(sizes, data, block, weighted):
    size = data.draw(st.integers(1, sum(sizes)))
    weights = [data.draw(st.integers(1, 3)) for _ in sizes] if weighted else None
    epochs = stream(60, sizes=sizes, global_batch_size=size, block=block, weights=weights)
    assert epochs.shape[1] == sum(sizes) // size * size
    if not weighted:
        assert {len(set(epoch)) for epoch in epochs} == {epochs.shape[1]}
    if epochs.shape[1] >= 3 * len(sizes):
        assert set(epochs.ravel()) == set(range(sum(sizes)))


def test_each_epoch_visits_clips_once_in_a_new_order():
    def epochs(seed):
        batches = Order(sizes=[23], global_batch_size=5, seed=seed).batches(range(4 * 6))
        slots = [slot for batch in batches for slot in batch]
        return [tuple(slot.clip for slot in slots if slot.epoch == epoch) for epoch in range(6)]

    assert [len(set(clips)) for clips in epochs(0)] == [20] * 6
    assert len({*epochs(0), *epochs(1)}) == 12
    assert set().union(*epochs(0)) == set(range(23))


def stream(epochs, **settings):
    """(epochs, places)."""
    order = Order(**{"global_batch_size": 10, "seed": 0} | settings)
    batches = order.batches(range(epochs * order.steps_per_epoch))
    return np.array([slot.clip for batch in batches for slot in batch]).reshape(epochs, -1)


KINDS = {
    "blocks": {"block": 7},
    "weights": {"weights": [1, 3], "block": 4},
    "classes": {"classes": [[np.arange(5), np.arange(5, 60)], [np.arange(43)]]},
    "lengths": {"seconds": np.random.RandomState(0).rand(103)},
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_order_resumes_anywhere_on_any_ranks(kind):
    order = Order(sizes=[60, 43], global_batch_size=10, seed=1, **KINDS[kind])
    halves = zip(*(order.batches(range(17, 35), rank, 2) for rank in range(2)), strict=True)
    assert [first + second for first, second in halves] == list(order.batches(range(35)))[17:]


def test_blocks_are_read_together_and_every_clip_once():
    first, second = stream(2, sizes=[20000], block=50)
    assert sorted(first) == sorted(second) == list(range(20000))
    # 16 blocks are open at a time, each of which lies across two of these.
    assert max(len(set(first[at : at + 400] // 50)) for at in range(0, 20000, 400)) <= 4 * 16
    assert min(len(set(batch // 50)) for batch in first[:19000].reshape(-1, 10)) >= 4
    assert len({*first[:800]} & {*second[:800]}) < 300


def test_weights_are_shares_and_all_data_is_reached():
    epochs = stream(4, sizes=[900, 100], weights=[1, 3])
    assert (epochs < 900).sum(1).tolist() == [250] * 4
    assert 0.15 < (epochs[0, :200] < 900).mean() < 0.35
    visits = Counter(epochs.ravel().tolist())
    assert {visits[clip] for clip in range(900)} == {1, 2}
    assert {visits[clip] for clip in range(900, 1000)} == {30}
    assert (stream(1, sizes=[5, 95], weights=[1e-9, 1]) < 5).sum() == 1


def test_balanced_classes_are_drawn_equally_and_each_walked_through():
    classes = [np.arange(2), np.arange(2, 10), np.arange(10, 100)]
    visits = Counter(stream(27, sizes=[100], classes=[classes]).ravel().tolist())
    assert [sum(visits[clip] for clip in some) for some in classes] == [900] * 3
    assert {visits[clip] for clip in classes[2]} == {10}


def test_similar_lengths_share_a_batch_and_the_batches_come_in_no_order():
    seconds = np.random.RandomState(0).uniform(0, 10, 1230)
    first, second = stream(2, sizes=[1230], seconds=seconds)
    assert sorted(first) == list(range(1230)) and (first != second).mean() > 0.9
    batches = seconds[first].reshape(-1, 10)
    assert np.ptp(batches, axis=1).mean() < 0.4
    assert abs(np.corrcoef(batches[:50].mean(1), np.arange(50))[0, 1]) < 0.4
