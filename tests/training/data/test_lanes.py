"""The order of a run on remote shards."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from training.data.lanes import LaneOrder


def order_of(*sources, batch=16, **options):
    """Each source is its shards' sizes, or else its number of clips on a disk."""
    shards = [None if isinstance(one, int) else np.array(one) for one in sources]
    sizes = [int(np.sum(one)) for one in sources]
    return LaneOrder(sizes=sizes, shard_sizes=shards, global_batch_size=batch, seed=0, **options)


def epoch_of(order, epoch=0, rank=0, ranks=1):
    steps = range(epoch * order.steps_per_epoch, (epoch + 1) * order.steps_per_epoch)
    return np.array([[one.clip for one in some] for some in order.batches(steps, rank, ranks)])


SOURCES = st.integers(1, 40) | st.lists(st.integers(0, 30), min_size=1, max_size=60).filter(any)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(st.integers(1, 30), min_size=12, max_size=60),
    st.lists(SOURCES, max_size=2),
    st.sampled_from([6, 12]),
    st.sampled_from([None, 1, 200]),
    st.booleans(),
)
def test_an_epoch_has_each_clip_once_on_any_ranks_and_from_any_step(
    first, others, batch, window, by_length
):
    lengths = (lambda clips: clips % 7) if by_length else None
    order = order_of(first, *others, batch=batch, window=window, seconds_of=lengths, mixup=True)
    for epoch in (0, 1):
        clips = epoch_of(order, epoch).ravel().tolist()
        assert len({*clips}) == len(clips) > order.clips - batch
        assert {*clips} <= {*range(order.clips)}
    steps = range(2 * order.steps_per_epoch)
    whole, start = [*order.batches(steps)], len(steps) // 3
    for slots in whole:
        at = {one.position: one.clip for one in slots}
        assert all(at[one.partner.position] == one.partner.clip != one.clip for one in slots)
    for ranks in (2, 3):
        parts = zip(*(order.batches(steps[start:], r, ranks) for r in range(ranks)), strict=True)
        assert [[one for some in part for one in some] for part in parts] == whole[start:]


def test_weights_hold_in_each_batch_and_every_clip_is_reached_in_turn():
    order = order_of([20] * 100, [10] * 8, 120, batch=40, weights=[2, 1, 1])
    epochs = np.concatenate([epoch_of(order, epoch) for epoch in range(20)])
    shares = (epochs < 2000).mean(1)
    assert shares.mean() == 0.5 and shares.std() < 0.08
    counts = Counter(epochs.ravel().tolist())
    assert {counts[clip] for clip in range(2000)} == {11}
    assert {counts[clip] for clip in range(2000, 2080)} == {137, 138}
    assert {counts[clip] for clip in range(2080, 2200)} == {91, 92}


@pytest.mark.parametrize("mixup", [False, True])
@pytest.mark.parametrize(("shards", "batch"), [(40, 12), (100, 32), (400, 8), (400, 256)])
def test_four_nodes_need_each_shard_about_once_and_few_at_a_time(shards, batch, mixup):
    sizes = np.random.RandomState(0).randint(40, 60, shards)
    order, fetched = order_of(sizes, batch=batch, mixup=mixup), 0
    for node in range(4):
        first, last = {}, {}
        for step, slots in enumerate(order.batches(range(order.steps_per_epoch), node, 4)):
            clips = [one.clip for slot in slots for one in (slot, slot.partner) if one]
            for shard in np.searchsorted(sizes.cumsum(), clips, "right").tolist():
                first.setdefault(shard, step)
                last[shard] = step
        fetched += len(first)
        held = (sum(first[one] <= step <= last[one] for one in first) for step in first.values())
        # With an odd number of bands to a node, a partner may be another node's.
        assert max(held) <= shards / 10 or mixup
    assert fetched <= (1.2 * shards if mixup else shards + 3)


def test_shards_of_one_class_each_give_mixed_batches():
    """A class has 20 shards in a row. The reference is a shuffle of all the clips."""
    order = order_of([100] * 400, batch=64)
    shuffled = np.random.RandomState(0).permutation(40000).reshape(-1, 64)
    ours, best = (
        np.mean([len({*batch // 2000}) for batch in clips]) for clips in (epoch_of(order), shuffled)
    )
    assert ours > 0.95 * best
    # Nor does a clip keep its company, or its time, from one epoch to the next.
    steps = [epoch_of(order, epoch).ravel().argsort() // 64 for epoch in (0, 1)]
    assert abs(np.corrcoef(*steps)[0, 1]) < 0.1
    assert max(Counter(zip(*steps, strict=True)).values()) < 8


def test_clips_of_like_length_share_a_batch():
    seconds = np.random.RandomState(0).uniform(1, 10, 40000)
    order = order_of([200] * 200, batch=64, seconds_of=lambda clips: seconds[clips])
    padded = [seconds[epoch_of(one)].max(1).mean() for one in (order, order_of([200] * 200))]
    assert padded[0] < 1.3 * seconds.mean() < 1.6 * seconds.mean() < padded[1]
