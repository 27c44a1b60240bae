"""The frame head, `frame_scores` and `detect`."""

import numpy as np
import pytest
import torch

import open_clap
from open_clap import Event, InputError
from open_clap.audio.fit import Clip, stack_clips
from open_clap.detection import RIVALS
from open_clap.events import active_frames, events_above, frame_edges, merge_events, peaks
from open_clap.towers.swin import use_kernels
from tests.support.events import RATE, with_tones
from tests.support.models import TOWERS, tiny_encoder, tiny_model, unsettle
from tests.support.runs import assert_identical

PHRASES = ["a hum", "a whistle"]
SOUND = with_tones(3.43, [(0.5, 1.2, "low_hum"), (2, 3, "high_whistle")])


def framed(**changes):
    model = unsettle(tiny_model(frame_head=True, **changes))
    torch.nn.init.normal_(model.frame_head.output.weight, std=0.1)
    return model


def scores_of(model, sound=SOUND, **options):
    return model.frame_scores(sound, PHRASES, sample_rate=RATE, **options)


@pytest.mark.parametrize(
    "settings",
    [
        {"amodel": "spectrogram-transformer", "clip_seconds": 4},
        {"amodel": "HTSAT-nano", "clip_seconds": 10, "hop_samples": 160, "enable_fusion": True},
        {"amodel": "HTSAT-nano", "clip_seconds": 4, "mels": 128, "fft_samples": 1024},
        {"amodel": "PANN-nano", "clip_seconds": 4},
        {"family": "wav2vec2", "clip_seconds": 4},
        {"family": "audio-spectrogram-transformer", "clip_seconds": 1.2},
        {"family": "whisper", "clip_seconds": 4},
    ],
    ids=lambda settings: " ".join(map(str, settings.values())),
)
def test_a_head_changes_no_embedding_and_its_frames_follow_the_audio(settings, tmp_path, request):
    if family := settings.get("family"):
        whisper = family == "whisper" and request.getfixturevalue("published")(
            "openai/whisper-tiny"
        )
        given = {
            "amodel": whisper or tiny_encoder(tmp_path, family),
            "clip_seconds": settings["clip_seconds"],
        }
        model = open_clap.create_model(open_clap.model_config(**TOWERS | given)).eval()
    else:
        model = tiny_model(**settings).eval()
    before = model.embed_audio(SOUND, sample_rate=RATE)
    model.add_frame_head()
    assert_identical(model.embed_audio(SOUND, sample_rate=RATE), before)

    seconds = settings["clip_seconds"]
    for middle in (0.3 * seconds, 0.8 * seconds):
        bursts = [], [(middle - 0.05, middle + 0.05, "middle_tone")]
        clips = torch.from_numpy(np.stack([with_tones(seconds, some) for some in bursts]))
        with torch.no_grad():
            quiet, loud = model.encode_frames(clips, torch.tensor([clips.shape[1]] * 2)).embeddings
        assert len(loud) == 10 * seconds
        assert ((loud - quiet).norm(dim=1).argmax() + 0.5) / 10 == pytest.approx(middle, abs=0.26)


def test_training_and_the_kernels_see_the_same_frames_and_embeddings():
    model = framed(amodel="HTSAT-nano")
    audio, lengths = torch.from_numpy(SOUND[None, :RATE]), torch.tensor([RATE])
    plain = model.encode_frames(audio, lengths)
    given = model.audio_input(audio, lengths, None, None)
    assert_identical(model.audio_tower.with_steps(given)[0], model.audio_tower(given))
    use_kernels(model)
    torch.testing.assert_close(model.encode_frames(audio, lengths), plain, atol=1e-4, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 0.5])
def test_a_gpu_gives_the_cpus_scores(window):
    model = framed(amodel="HTSAT-nano")
    expected = scores_of(model, window_seconds=window)
    found = scores_of(model.cuda(), window_seconds=window)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("hop_samples", [160, 480])
def test_a_short_clips_frames_do_not_depend_on_its_batch(hop_samples):
    model = framed(clip_seconds=3, hop_samples=hop_samples)
    short, long = (Clip(torch.from_numpy(SOUND[:size]), size) for size in (13000, 47000))
    alone, beside = (
        model.encode_frames(*stack_clips(some)[:2]) for some in ([short], [short, long])
    )
    for one, other in zip(alone[:2], beside[:2], strict=True):
        assert one.isfinite().all()
        torch.testing.assert_close(one[0, :9], other[0, :9], atol=1e-5, rtol=0)


def test_a_long_recording_is_covered_by_the_middles_of_overlapping_clips():
    model = framed()
    times, scores = scores_of(model, batch_size=3)
    assert times.tolist() == pytest.approx([*(np.arange(34) / 10 + 0.05), 3.415])
    # Each clip's first frame, and the frames that it answers for.
    for first, start, end in [(0, 0, 9), (8, 9, 17), (16, 17, 25), (24, 25, 29), (25, 29, 35)]:
        alone = scores_of(model, SOUND[1600 * first :][:RATE]).scores
        torch.testing.assert_close(scores[start:end], alone[start - first : end - first])
    one = model.frame_scores(SOUND, PHRASES[1], sample_rate=RATE).scores
    torch.testing.assert_close(one[:, 0], scores[:, 1])
    assert scores_of(model, SOUND[:5]).scores.shape == (1, 2)


@pytest.mark.parametrize(("window", "hop"), [(None, None), (0.3, 0.7), (0.25, 0.03)])
def test_with_no_head_it_slides_windows_and_says_so(window, hop, caplog):
    model = unsettle(tiny_model())
    times, scores = scores_of(model, window_seconds=window, hop_seconds=hop)
    assert ("no frame head, so it answers by sliding windows of 1 s" in caplog.text) == (not window)
    window, hop = window or 1, hop or 0.5
    starts, rows = model.embed_windows(
        SOUND, sample_rate=RATE, window_seconds=window, hop_seconds=hop
    )
    texts = model.embed_text([f"This is a sound of {one}." for one in (*PHRASES, *RIVALS)])
    odds = (model.logit_scale_a.detach().exp() * rows @ texts.T).exp()
    logits = (odds[:, :2] / odds[:, 2:].mean(1, keepdim=True)).log()
    centres = (starts + (starts + window).clamp(max=3.43)) / 2
    expected = np.stack([np.interp(times, centres, column) for column in logits.T], 1)
    np.testing.assert_allclose(scores.logit(), expected, atol=1e-4)


def test_the_head_is_saved_with_its_model(tmp_path, caplog):
    open_clap.save(model := framed(), tmp_path / "framed")
    assert_identical(scores_of(open_clap.load(tmp_path / "framed")), scores_of(model))
    assert open_clap.load(tmp_path / "framed", frame_head=False).frame_head is None

    open_clap.save(tiny_model(), tmp_path / "plain")
    assert open_clap.load(tmp_path / "plain", frame_head=True).frame_head.input.weight.std() > 0
    (tmp_path / "plain" / "model.safetensors").replace(tmp_path / "framed" / "model.safetensors")
    with pytest.raises(InputError, match=r"frame_head\.anchors is missing"):
        open_clap.load(tmp_path / "framed")


def test_detect_makes_events_of_the_smoothed_scores():
    model = framed()
    scores = scores_of(model).scores.numpy()
    threshold = float(np.median(scores))
    events = model.detect(SOUND, PHRASES, sample_rate=RATE, threshold=threshold)
    above = np.pad(scores > threshold, ((1, 1), (0, 0)), "edge").astype(int)
    expected = above[:-2] + above[1:-1] + above[2:] >= 2
    assert events == sorted(events) and expected.any() and not expected.all()
    assert (active_frames(events, PHRASES, frame_edges(3.43)) == expected).all()


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda model: model.detect(SOUND, [], sample_rate=RATE), "no phrases"),
        (lambda model: model.detect(SOUND, "a", sample_rate=RATE, threshold=50), "below 1, got 50"),
        (lambda model: scores_of(model, window_seconds=2), "at most 1 s"),
        (lambda model: model.frame_scores("none.wav", "a"), "none.wav"),
        (lambda _: tiny_model(amodel="HTSAT-nano", mels=16, frame_head=True), "that keeps time"),
    ],
)
def test_mistakes_are_named(use, message):
    with pytest.raises(InputError, match=message):
        use(framed())


def test_events_and_frames():
    given = [
        Event(3, 4, "a"),
        Event(0, 2, "a"),
        Event(2, 2.5, "a"),
        Event(0.5, 1, "a"),
        Event(1, 3, "b"),
    ]
    assert merge_events(given) == [Event(0, 2.5, "a"), Event(1, 3, "b"), Event(3, 4, "a")]
    edges = frame_edges(0.43)
    brief = active_frames([Event(0.06, 0.26, "a"), Event(0.31, 0.33, "b")], "ab", edges)
    assert brief.T.tolist() == [[0, 1, 1, 0, 0], [0, 0, 0, 1, 0]]
    scores = np.array([[0.9], [0.5], [0.2], [0.6], [0.7]])
    assert events_above(0.5, scores, "a", edges) == [(0, 0.1, "a", 0.9), (0.3, 0.43, "a", 0.7)]


def test_a_moment_lasts_while_it_keeps_half_its_score():
    scores = np.repeat([0.01, 0.3, 0.01, 0.2, 0.8, 0.5, 0.1, 0.3, 0.01], 2)
    found = peaks(np.log(scores / (1 - scores)), frame_edges(1.8), 3)
    assert [one[:2] for one in found] == [(0.8, 1.2), (0.2, 0.4), (1.4, 1.6)]
    assert found[0][2] == pytest.approx(np.log(4))
