"""Each tower, front end included, against the encoder behind its own feature extractor."""

import warnings

import pytest
import torch
from torch.nn import functional as F
from transformers import AutoFeatureExtractor, AutoModel

import open_clap
from open_clap import InputError, create_model, model_config
from open_clap.audio.decode import read_audio
from open_clap.towers.base import AudioInput
from tests.support.models import FUSED, TOWERS, tiny_encoder

WHISPER, WAV2VEC2 = "openai/whisper-tiny", "facebook/wav2vec2-base-960h"


def model_with(amodel, **changes):
    return create_model(model_config(**TOWERS | {"amodel": amodel} | changes)).eval()


@pytest.fixture(scope="module")
def music(recordings):
    return read_audio(recordings / "formats" / "music.flac", 16000)[32000:]


@torch.no_grad()
def outputs(amodel, clip, seconds):
    """Ours for a clip that does not fill `seconds`, and the reference's for the clip alone."""
    tower, lengths = model_with(amodel, clip_seconds=seconds).audio_tower, torch.tensor([len(clip)])
    padded = F.pad(torch.from_numpy(clip), (0, round(seconds * 16000) - len(clip)))[None]
    reference = AutoModel.from_pretrained(amodel)
    reference = reference.encoder if amodel == WHISPER else reference
    inputs = AutoFeatureExtractor.from_pretrained(amodel)(
        clip, sampling_rate=16000, return_tensors="pt"
    )
    return tower(AudioInput(tower.features(padded, lengths), lengths)), reference(**inputs)


def test_whisper(published, music):
    published(WHISPER)
    ours, theirs = outputs(WHISPER, music[:48000], 30)
    torch.testing.assert_close(ours.pooled, theirs[0][:, :150].mean(1), atol=1e-3, rtol=1e-3)


def test_wav2vec2(published, music):
    published(WAV2VEC2)
    ours, theirs = outputs(WAV2VEC2, music[:32000], 2)
    torch.testing.assert_close(ours.pooled, theirs[0].mean(1), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", ["wav2vec2", "hubert", "wavlm"])
def test_encoders_that_take_a_mask_do_not_hear_the_padding(tmp_path, music, family):
    ours, theirs = outputs(tiny_encoder(tmp_path, family), music[:9000], 1)
    assert ours.mask.sum() == theirs[0].shape[1]
    torch.testing.assert_close(ours.pooled, theirs[0].mean(1), atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:At least one mel filter")
def test_ast(tmp_path, music):
    ours, theirs = outputs(tiny_encoder(tmp_path, "audio-spectrogram-transformer"), music[:9000], 1)
    torch.testing.assert_close(ours.tokens, theirs.last_hidden_state, atol=2e-3, rtol=1e-3)
    torch.testing.assert_close(ours.pooled, theirs.pooler_output, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", ["whisper", "data2vec-audio", "audio-spectrogram-transformer"])
def test_a_saved_model_needs_no_source_and_ignores_batch_mates(published, tmp_path, family):
    source = tmp_path / "source"
    source.symlink_to(published(WHISPER)) if family == "whisper" else tiny_encoder(source, family)
    model = model_with(str(source), clip_seconds=1)
    open_clap.save(model, tmp_path / "model")
    source.rename(tmp_path / "gone")

    clips = [0.1 * torch.randn(length) for length in (1, 5000, 16000, 40000)]
    alone = open_clap.load(tmp_path / "model").embed_audio(clips, sample_rate=16000, batch_size=1)
    torch.testing.assert_close(
        alone, model.embed_audio(clips, sample_rate=16000), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("family", ["audio-spectrogram-transformer", "wavlm"])
def test_an_encoder_gives_no_warning(tmp_path, family, recwarn):
    folder = tiny_encoder(tmp_path, family)
    recwarn.clear()
    warnings.simplefilter("always")
    model_with(folder, clip_seconds=1).embed_audio(torch.randn(5000), sample_rate=16000)
    assert [str(warning.message) for warning in recwarn] == []


def test_time_stripes_silence_the_waveform(tmp_path):
    model, waveform = (
        model_with(tiny_encoder(tmp_path, "hubert"), clip_seconds=1),
        torch.randn(2, 16000),
    )
    in_time, in_mels = (
        torch.tensor([[stripe]] * 2) for stripe in ([0, 101, 0, 64], [0, 101, 0, 7])
    )
    assert torch.pdist(model.encode_audio(waveform, stripes=in_time)) < 1e-6
    assert torch.equal(model.encode_audio(waveform, stripes=in_mels), model.encode_audio(waveform))


@pytest.mark.parametrize(
    ("amodel", "changes", "message"),
    [
        (WHISPER, {"sample_rate": 48000}, "--sample-rate 16000, not 48000"),
        (WHISPER, {"clip_seconds": 31}, "at most 30"),
        (FUSED, {}, "is a clap model.*--pretrained-audio"),
    ],
)
def test_what_an_encoder_cannot_do_is_refused(published, amodel, changes, message):
    with pytest.raises(InputError, match=message):
        model_with(published(amodel), **changes)
