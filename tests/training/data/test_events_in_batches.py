"""Scenes, and times that follow the audio: each target is checked against the tone in its frame."""

import numpy as np
import pytest
import torch

from open_clap import Event, InputError
from tests.support.events import RATE, with_tones, write_events
from tests.support.runs import assert_identical, flags, prepare
from tests.support.sounds import PITCHES, write_wav
from tests.support.sources import items, open_source
from training.data.augment.events import Phrases
from training.data.augment.scenes import loud_stretches
from training.data.captions import swap_order, tell_order
from training.data.sources.spec import Spec


@pytest.fixture(scope="module")
def events(tmp_path_factory):
    return write_events(tmp_path_factory.mktemp("events"), files=12)


@pytest.fixture(scope="module")
def bursts(tmp_path_factory):
    """Labelled clips that are mostly quiet, at another rate than the model's."""
    folder = tmp_path_factory.mktemp("bursts")
    for number, label in enumerate([*PITCHES] * 4):
        (folder / label).mkdir(exist_ok=True)
        samples = with_tones(0.9, [(0.2, 0.7, label)], 22050, number)
        write_wav(folder / label / f"{number}.wav", samples, 22050)
    return folder


def batches(source, extra=""):
    return [*prepare(flags(source, "unused", f"--loss frames --prompt {{}} {extra}"))[1]]


def agreement(some, speed=1.0, least_db=-45):
    """The shares of the targets of 1 whose tone is there, and of those of 0 whose tone is not."""
    right = [[], []]
    for batch in some:
        for audio, phrases, targets in zip(
            batch.audio, batch.phrases, batch.frame_targets, strict=True
        ):
            for frame, samples in enumerate(audio[: len(audio) // 1600 * 1600].view(-1, 1600)):
                # The middle of the frame alone.
                spectrum = (
                    torch.fft.rfft(samples[640:960] * torch.hann_window(320), 1600).abs() / 80
                )
                for phrase, target in zip(phrases, targets[frame].tolist(), strict=False):
                    level = (
                        20 * spectrum[round(speed * PITCHES[phrase.replace(" ", "_")] / 10)].log10()
                    )
                    if target >= 0:
                        right[target].append((level > least_db) == target)
    assert min(map(len, right)) > 100
    return [np.mean(one) for one in right]


@pytest.mark.parametrize(
    ("extra", "speed"),
    [
        ("", 1),
        ("--enable-fusion --amodel PANN-nano", 1),
        ("--clip-seconds 5 --data-filling repeat", 1),
        ("--clip-seconds 5 --data-filling repeatpad --speed-factor 1.5", 1.5),
        ("--speed-factor 0.6", 0.6),
    ],
)
def test_times_follow_crops_filling_and_speed(events, extra, speed):
    assert min(agreement(batches(events, extra), speed, -30)) > 0.96


def test_a_mixture_has_both_clips_events(events):
    silent, heard = agreement(batches(events, "--mixup"))
    assert silent > 0.96 and heard > 0.8


def test_a_clip_with_no_times_has_no_targets_also_in_a_mixture(events, table):
    for extra in ("", "--mixup"):
        for batch in batches(f"{events} {table}", extra):
            timed, known = batch.sources == 0, (batch.frame_targets >= 0).flatten(1).any(1)
            partners = torch.arange(12) + (batch.partner_offsets if extra else 0)
            assert known.tolist() == (timed & timed[partners]).tolist()


@pytest.mark.parametrize("kind", ["bursts", "events"])
def test_a_scenes_events_are_where_its_tones_are(kind, request):
    some = batches(f"scenes:{request.getfixturevalue(kind)}", "--clip-seconds 3 --max-steps 3")
    hits = []
    for batch in some:
        spectra = torch.fft.rfft(batch.audio.view(12, 30, 1600) * torch.hann_window(1600)).abs()
        for spectrum, phrases, targets in zip(
            spectra, batch.phrases, batch.frame_targets, strict=True
        ):
            for column, phrase in enumerate(phrases):
                at = PITCHES[phrase.replace(" ", "_")] // 10
                ratios = spectrum[:, at] / spectrum[:, at + 4 : at + 12].mean(1)
                hits += zip(targets[:, column].tolist(), (ratios > 3).tolist(), strict=True)
    for target in (0, 1):
        assert np.mean([heard == target for one, heard in hits if one == target]) > 0.9


def test_scenes_follow_from_the_seed_and_are_new_in_each_epoch(bursts):
    source = f"scenes:{bursts}"
    first, second = batches(source, "--max-steps 2")
    again = batches(source, "--max-steps 2 --workers 2")[1]
    assert_identical(again.tensors(), second.tensors())
    others = torch.cat([second.audio, batches(source, "--max-steps 1 --seed 1")[0].audio])
    assert torch.cdist(first.audio, others).min() > 0.1 and first.audio.abs().max() < 1
    one, other = (open_source(source).item(3) for _ in range(2))
    assert one.annotations == other.annotations and len(one.audio.waveform) == 480000


def test_options_and_exclusions_reach_the_clips_of_scenes(table, tmp_path):
    source = open_source(f"scenes:{table}::where=label=low_hum")
    assert (source.name, len(source), source.phrases()) == ("sounds-scenes", 16, ["low_hum"])
    assert str(Spec.parse("scenes:a.csv::weight=2").absolute()).startswith("scenes:/")
    (ids := tmp_path / "ids.txt").write_text("\n".join(map(str, range(0, 48, 3))))
    heard = {
        one
        for batch in batches(f"scenes:{table}", f"--exclude {ids}")
        for some in batch.labels
        for one in some
    }
    assert heard == {"middle_tone", "high_whistle"}


def test_captions_become_phrases_and_bad_clips_are_left_out(tmp_path):
    write_wav(tmp_path / "a.wav", with_tones(1, [(0.2, 0.6, "low_hum")]), RATE)
    write_wav(tmp_path / "b.wav", np.zeros(RATE), RATE)
    (tmp_path / "c.wav").write_text("not audio")
    (tmp_path / "t.csv").write_text("audio,caption\na.wav,A fridge hums.\nb.wav,Nothing\nc.wav,Bad")
    scenes = items(open_source(f"scenes:{tmp_path / 't.csv'}"))
    assert {label for one in scenes for label in one.annotations.labels} == {"a fridge hums"}
    assert all(np.isfinite(one.audio.waveform).all() for one in scenes)


def test_frames_need_times(table):
    with pytest.raises(InputError, match=f"has no times: .* --train-data scenes:{table}"):
        batches(table)


def test_events_are_cut_by_their_energy():
    samples = with_tones(3, [(0.5, 1, "low_hum"), (1.2, 1.4, "low_hum"), (2, 2.5, "low_hum")])
    assert loud_stretches(samples + 0.3, RATE) == [(8000, 22400), (32000, 40000)]
    assert loud_stretches(np.zeros(5, "f"), RATE) == []


def test_a_caption_tells_the_order():
    given = [(0, 10, "rain"), (1, 3, "dog"), (4, 5, "siren"), (6, 7, "siren"), (6.2, 8, "cat")]
    assert (
        tell_order([Event(*one) for one in given]) == "rain and dog, then siren, then siren and cat"
    )


@pytest.mark.parametrize(
    ("caption", "swapped"),
    [
        ("dog, then cat, then rain", "rain, then cat, then dog"),
        ("A dog barks followed by a car horn.", "A car horn followed by a dog barks."),
        ("TV noise and then a bang", "a bang and then TV noise"),
        ("dog, then cat, then dog", ""),
        ("Then a dog barks and strengthens", ""),
        ("", ""),
    ],
)
def test_swapping(caption, swapped):
    assert swap_order(caption) == swapped


def test_no_negative_shares_a_word_with_a_clips_own_phrases():
    alike = ["a dog barks", "Barking", "sneezing sound", "babies", "the dogs", "clapping sound"]
    others = ["a siren sound", "rain sound", "bar sound", "wind sound", "cat sound", "car sound"]
    own = ["barking_dog", "a baby sneezes", "clap sound"]
    found = Phrases(alike + others).for_clip(
        [Event(0, 1, one) for one in own], np.random.RandomState(0)
    )
    assert found[:3] == own and sorted(found[3:]) == sorted(others)
