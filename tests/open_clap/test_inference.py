import json
from copy import deepcopy

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from open_clap import AudioError, InputError
from open_clap.audio.arrays import open_audio
from tests.support.models import tiny_model, unsettle
from tests.support.runs import assert_identical
from tests.support.sounds import write_wav

KINDS = [{}, {"amodel": "HTSAT-nano", "enable_fusion": True, "data_filling": "repeatpad"}]


def close(one, other):
    torch.testing.assert_close(one, other, atol=1e-5, rtol=0)


@pytest.fixture(params=KINDS, ids=["plain", "fused"])
def model(request):
    return unsettle(tiny_model(**request.param))


@pytest.mark.parametrize("seconds", [0.4, 3.3])
def test_every_form_of_a_sound_embeds_alike(model, tmp_path, seconds):
    integers = np.random.RandomState(0).randint(-9000, 9000, (int(seconds * 22050), 2), "int16")
    stereo = integers / 32768
    path = write_wav(tmp_path / "a.wav", stereo, 22050)
    expected = model.embed_audio(path)
    assert expected.shape == (1, 16) and not expected.requires_grad
    mono = torch.tensor(stereo.mean(1))
    forms = [str(path), path.read_bytes(), stereo, integers, [stereo.T], stereo.T[None], mono]
    forms += [mono[None], stereo[:, ::-1], iter([path]), np.array([str(path)])]
    for form in forms:
        close(model.embed_audio(form, sample_rate=22050), expected)


def test_training_mode_is_put_aside_and_given_back():
    model = tiny_model(amodel="PANN-6").train()
    model.text_tower.eval()
    before, clip = deepcopy(model.state_dict()), torch.randn(9000)
    assert_identical(*(model.embed_audio(clip, sample_rate=8000) for _ in range(2)))
    assert_identical(model.state_dict(), before)
    assert model.audio_tower.training and not model.text_tower.training


def test_without_fusion_a_long_recording_is_the_mean_of_clips_that_cover_it():
    model, long = tiny_model(), torch.randn(40000) * torch.linspace(0, 0.5, 40000)
    clips = [long[start : start + 16000] for start in (0, 12000, 24000)]
    expected = F.normalize(model.embed_audio(clips, sample_rate=16000).mean(0), dim=0)
    close(model.embed_audio([long[:50], long], sample_rate=16000, batch_size=2)[1], expected)


@pytest.mark.parametrize(
    ("window", "hop", "starts"),
    [(None, None, [0, 1, 2]), (0.5, 0.8, [0, 0.8, 1.6]), (1, 0.4, [0, 0.4, 0.8, 1.2])],
)
def test_each_window_embeds_as_a_clip_of_its_own(model, window, hop, starts):
    long = torch.randn(35200) * torch.linspace(0, 0.5, 35200)
    found = model.embed_windows(long, window_seconds=window, hop_seconds=hop, sample_rate=16000)
    assert found.starts.tolist() == pytest.approx(starts)
    clips = [long[round(start * 16000) :][: round((window or 1) * 16000)] for start in starts]
    close(found.embeddings, model.embed_audio(clips, sample_rate=16000))


@pytest.mark.parametrize("rate", [16000, 44100])
@pytest.mark.parametrize("seconds", [0.4, 2.5])
def test_gradients_reach_a_tensor_and_match_finite_differences(model, rate, seconds):
    def score(clip):
        return (model.embed_audio([clip], sample_rate=rate) * model.embed_text("rain")).sum()

    clip = (0.1 * torch.randn(2, int(seconds * rate))).requires_grad_()
    (gradient,) = torch.autograd.grad(score(clip), clip)
    step = 0.003 * F.normalize(gradient.flatten(), dim=0).view_as(clip)
    change = (score(clip.detach() + step) - score(clip.detach() - step)) / 2
    assert change.item() == pytest.approx((gradient * step).sum().item(), rel=0.1)
    close(score(clip), score(clip.detach()))


@pytest.mark.parametrize("rate", [8000, 22050, 48000])
def test_the_resamplers_gradient_is_its_transpose(rate):
    x = torch.randn(5001, requires_grad=True)
    (y,) = open_audio(x, rate, tiny_model().config.front_end).chunks()
    (gradient,) = torch.autograd.grad(y, x, y.detach())
    assert (gradient @ x).item() == pytest.approx((y @ y).item(), rel=1e-3)


def test_texts_keep_their_order_and_repeats():
    model, texts = tiny_model(), ["a long caption", "", "rain", "a long caption", "x" * 999]
    close(model.embed_text(texts, batch_size=2), torch.cat([model.embed_text(t) for t in texts]))
    assert model.embed_text([]).shape == model.embed_audio([]).shape == (0, 16)


def test_classify_uses_the_learned_scale_and_averages_prompts(table):
    model, paths = tiny_model(), [table.parent / "0.wav", table.parent / "1.wav"]
    model.logit_scale_a.data.fill_(3)
    classes = [
        model.embed_text([f"a {label}", f"{label}!"]).mean(0) for label in ("low hum", "dog")
    ]
    cosines = model.embed_audio(paths) @ F.normalize(torch.stack(classes)).T
    for raw, scores in ((True, cosines), (False, (np.exp(3) * cosines).softmax(1))):
        found = model.classify(
            paths, ["low_hum", "dog", "dog"], prompt=["a {}", "{}!"], cosines=raw
        )
        expected = [dict(zip(["low_hum", "dog"], row, strict=True)) for row in scores.tolist()]
        assert found == [pytest.approx(one, abs=1e-5) for one in expected]
    single = model.classify(paths[0], ["dog", "rain", "hum"])
    assert list(single.values()) == sorted(single.values(), reverse=True) and json.dumps(single)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.embed_audio(np.zeros((2, 8000)), sample_rate=8000), "several clips or the"),
        (lambda m: m.embed_audio([np.zeros((99, 800))], sample_rate=8000), "samples from channels"),
        (lambda m: m.embed_audio(np.zeros(8000)), "sample_rate="),
        (lambda m: m.embed_audio(np.zeros(80, "uint8"), sample_rate=8000), "got uint8"),
        (lambda m: m.embed_audio([0.1, 0.2], sample_rate=8000), "got float"),
        (lambda m: m.embed_audio(np.zeros(0), sample_rate=8000), "no samples"),
        (lambda m: m.embed_audio(np.array([0, np.inf]), sample_rate=8000), "non-finite"),
        (lambda m: m.embed_windows("a.wav", window_seconds=2), "at most 1 s"),
        (lambda m: m.embed_windows("a.wav", hop_seconds=0), "a hop must"),
        (lambda m: m.embed_text(["rain", float("nan")]), "string, got nan"),
        (lambda m: m.classify("a.wav", []), "no labels"),
        (lambda m: m.classify("a.wav", ["dog"], prompt="a sound"), "has no {}"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(InputError, match=message):
        call(tiny_model())


def test_a_bad_file_is_named(table):
    with pytest.raises(AudioError, match=r"absent\.wav"):
        tiny_model().embed_audio([table.parent / "0.wav", "absent.wav"])
