from dataclasses import replace

import numpy as np
import torch
from scipy import stats

from open_clap.audio.fit import fit_clip
from open_clap.audio.logmel import LogMel
from open_clap.audio.recording import Recording
from tests.support.models import tiny_model
from tests.support.runs import flags, prepare
from tests.support.sounds import PITCHES
from training.data.classes import Classes
from training.data.clip_reader import ClipReader, mix_log_mels, mix_waveforms
from training.data.order import Order
from training.data.source import Annotations, Item, Samples


def test_partners_are_of_the_same_global_batch_and_alike_on_any_ranks():
    order = Order(sizes=[600], global_batch_size=6, seed=1, mixup=True)
    whole = list(order.batches(range(200)))
    shares = zip(*(order.batches(range(200), rank, 3) for rank in range(3)), strict=True)
    assert [[slot for share in step for slot in share] for step in shares] == whole
    for batch in whole:
        assert all(s.partner[:3] in [other[:3] for other in batch if other != s] for s in batch)
    weights = [slot.weight for batch in whole for slot in batch]
    assert stats.kstest(weights, stats.beta(0.5, 0.5).cdf).pvalue > 0.01


def test_audio_and_labels_are_mixed_by_the_same_weights(table):
    state, _, data = prepare(flags(table, "unused"))
    labels = Classes(tuple(PITCHES)).multi_hot
    plain = next(data.training_batches(state.task.model, range(1), labels))
    data.order = replace(data.order, mixup=True)
    mixed = next(data.training_batches(state.task.model, range(1), labels))
    mixing = torch.zeros(12, 12)
    for slot in next(data.order.batches(range(1))):
        mixing[slot.position, slot.position] = slot.weight
        mixing[slot.position, slot.partner.position] = 1 - slot.weight
    torch.testing.assert_close(mixed.audio, mixing @ plain.audio)
    torch.testing.assert_close(mixed.targets, mixing @ plain.targets)


def test_under_fusion_the_views_are_those_of_the_mixture():
    model = tiny_model(amodel="HTSAT-nano", enable_fusion=True)
    reader, places = ClipReader.create(model, [], 60), [0.1, 0.5, 0.9]
    short, long = np.random.RandomState(0).randn(2, 40000).astype("f")
    short[9000:] = 0
    items = [Item("", Samples(x, 16000), "", Annotations()) for x in (short[:9000], long)]
    mixed = reader.mix(*((item, reader.read(item)) for item in items), 0.25, places)
    expected = fit_clip(Recording.in_memory(0.25 * short + 0.75 * long), reader.front_end, places)
    torch.testing.assert_close(mixed.views, expected.views)


def test_stored_log_mels_mix_as_their_waveforms_would():
    log_mel, (one, other) = LogMel(tiny_model().config.front_end), torch.randn(2, 160000)
    real = log_mel(mix_waveforms(one, 0.5 * other, 0.3)[None])
    stored = mix_log_mels(log_mel(one[None]), log_mel(0.5 * other[None]), 0.3)
    torch.testing.assert_close(
        *((10 ** (x / 10)).mean() for x in (stored, real)), rtol=0.02, atol=0
    )
