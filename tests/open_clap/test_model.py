import math

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from open_clap import FrontEndConfig, InputError, ModelConfig, model_config
from tests.support.models import tiny_model

AUDIO_TOWERS = ["spectrogram-transformer", "HTSAT-nano"]


@pytest.mark.parametrize("amodel", AUDIO_TOWERS)
def test_a_clip_embeds_the_same_alone_and_in_a_batch(amodel):
    model = tiny_model(amodel=amodel).eval()
    clips = [0.1 * torch.randn(length) for length in (1, 700, 4800, 9601, 16000)]
    lengths = torch.tensor([len(clip) for clip in clips])
    together = model.encode_audio(pad_sequence(clips, batch_first=True), lengths)
    alone = torch.cat([model.encode_audio(clip[None]) for clip in clips])
    torch.testing.assert_close(together, alone, atol=1e-5, rtol=0)
    torch.testing.assert_close(together.norm(dim=1), torch.ones(5))
    assert torch.pdist(together).min() > 1e-3


def test_log_mels_embed_as_their_audio_does():
    model, lengths = tiny_model(amodel="HTSAT-nano").eval(), torch.tensor([16000, 16000])
    audio = torch.tensor([[0.1], [0.01]]) * torch.randn(2, 16000)
    found = model.encode_clips(model.audio_tower.front_end(audio), lengths, None)
    torch.testing.assert_close(found, model.encode_audio(audio, lengths))


@pytest.mark.parametrize("pooling", ["mean", "cls"])
def test_a_caption_embeds_the_same_alone_and_in_a_batch(pooling):
    model = tiny_model(text_pooling=pooling).eval()
    captions = ["", "dog bites man", "man bites dog", "雨の音 " * 30]
    together = model.encode_text(*model.tokenizer(captions))
    alone = torch.cat([model.encode_text(*model.tokenizer(caption)) for caption in captions])
    torch.testing.assert_close(together, alone, atol=1e-5, rtol=0)
    assert torch.pdist(together).min() > 1e-4


@pytest.mark.parametrize("amodel", AUDIO_TOWERS)
def test_stripes_hide_what_is_under_them(amodel):
    model = tiny_model(amodel=amodel).eval()
    waveform = torch.randn(2, 16000) * torch.tensor([[0.01], [0.3]])
    everything = torch.tensor([[[0, 100, 0, 64]]] * 2)
    assert torch.pdist(model.encode_audio(waveform, stripes=everything)) < 1e-6
    assert torch.pdist(model.encode_audio(waveform)) > 1e-3


def test_both_logit_scales_start_at_the_usual_value_and_are_clamped():
    model = tiny_model()
    scales = [model.logit_scale_a, model.logit_scale_t]
    assert [scale.exp().item() for scale in scales] == pytest.approx([1 / 0.07] * 2)
    for value, clamped in [(9, math.log(100)), (-1, 0), (2, 2)]:
        for scale in scales:
            scale.data.fill_(value)
        model.clamp_logit_scales()
        assert [scale.item() for scale in scales] == pytest.approx([clamped] * 2)


def test_an_unknown_filling_lists_the_known_ones():
    with pytest.raises(InputError, match="pad, repeat, repeatpad, got 'loop'"):
        FrontEndConfig(data_filling="loop")


def test_fusion_has_one_mel_scale_however_it_is_configured():
    by_hand = ModelConfig(enable_fusion=True, front_end=FrontEndConfig(data_truncating="fusion"))
    assert by_hand.front_end == model_config(enable_fusion=True).front_end
    assert (by_hand.front_end.mel_scale, FrontEndConfig().mel_scale) == ("htk", "slaney")
    assert FrontEndConfig(data_truncating="fusion", mel_scale="slaney").mel_scale == "slaney"
