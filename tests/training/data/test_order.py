from hypothesis import given, settings
from hypothesis import strategies as st

from training.data.order import Order


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 4), st.integers(1, 5), st.integers(0, 40), st.integers(0, 30))
def test_ranks_slice_one_stream_from_any_step(ranks, share, extra, start):
    order = Order(clips=ranks * share + extra, global_batch_size=ranks * share, seed=1)
    shares = zip(*(order.batches(range(start, 40), r, ranks) for r in range(ranks)), strict=True)
    joined = [[slot for share in step for slot in share] for step in shares]
    assert joined == list(order.batches(range(40)))[start:]


def test_each_epoch_visits_clips_once_in_a_new_order():
    def epochs(seed):
        batches = Order(clips=23, global_batch_size=5, seed=seed).batches(range(4 * 6))
        slots = [slot for batch in batches for slot in batch]
        return [tuple(slot.clip for slot in slots if slot.epoch == epoch) for epoch in range(6)]

    assert [len(set(clips)) for clips in epochs(0)] == [20] * 6
    assert len({*epochs(0), *epochs(1)}) == 12
    assert set().union(*epochs(0)) == set(range(23))
