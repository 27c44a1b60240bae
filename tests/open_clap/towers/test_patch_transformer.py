import pytest
import torch
from torch.nn import functional as F

import open_clap
from open_clap import InputError
from open_clap.towers.packing import lay_out
from tests.support.models import tiny_model, unsettle

LENGTHS = torch.tensor([16000, 900, 5000, 7100, 3000])


@pytest.fixture
def model():
    return unsettle(tiny_model(amodel="patch-transformer", patch_frames=4, hop_samples=160))


@pytest.fixture
def given(model):
    waveform = torch.randn(5, 16000) * (torch.arange(16000) < LENGTHS[:, None])
    return model.audio_input(waveform, LENGTHS, None, None)


def by_hand(tower, log_mels, places):
    """One clip's chosen patches, with the rotary positions as products of complex numbers."""
    patches = F.pad(log_mels, (0, 0, 0, -len(log_mels) % 4)).reshape(-1, 4 * 64)
    x, (block,) = tower.embed(patches[places]), tower.layers
    turns = torch.polar(torch.ones(()), places[:, None] * 1000 ** -(torch.arange(4) / 4))
    query, key, value = block.qkv(block.attention_norm(x)).view(-1, 3, 4, 8).permute(1, 2, 0, 3)
    query, key = (torch.complex(*one.chunk(2, -1)) * turns for one in (query, key))
    weights = ((query @ key.conj().mT).real / 8**0.5).softmax(-1)
    x = x + block.attention_out((weights @ value).transpose(0, 1).flatten(1))
    return tower.norm(x + block.mlp(block.mlp_norm(x)))


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("packed", [False, True])
def test_each_clip_gets_what_its_kept_patches_give_alone(model, given, every, packed):
    from open_clap.towers.spectrogram_transformer import CENTRE_DB, SPREAD_DB

    frames, tower = (LENGTHS // 160 + 1).tolist(), model.audio_tower
    places = [torch.arange(0, -(-count // 4), every) for count in frames]
    kept = torch.nn.utils.rnn.pad_sequence(places, batch_first=True, padding_value=-1)
    layout = lay_out([*map(len, places)], kept.shape[1]) if packed else None
    assert not packed or len(layout) < len(places)
    output = tower(given._replace(kept=kept, layout=layout))
    for clip, own in enumerate(places):
        log_mels = (given.features[clip, : frames[clip]] - CENTRE_DB) / SPREAD_DB
        expected = by_hand(tower, log_mels, own)
        assert output.mask[clip].nonzero()[:, 0].tolist() == own.tolist()
        torch.testing.assert_close(output.tokens[clip, own], expected, atol=1e-5, rtol=1e-4)
        pooled = expected.mean(0) + expected.amax(0)
        torch.testing.assert_close(output.pooled[clip], pooled, atol=1e-5, rtol=1e-4)
    if every == 1:
        torch.testing.assert_close(tower(given).pooled, output.pooled, atol=1e-5, rtol=1e-4)


def test_no_padding_is_computed_when_it_embeds(model, given):
    seen = []
    model.audio_tower.embed.register_forward_pre_hook(lambda _, x: seen.append(x[0].shape[:2]))
    tokens = model.audio_tower(given).mask.sum()
    assert tokens == 53 and seen[0].numel() < 1.5 * tokens < 5 * 26


def test_it_is_saved_loaded_and_exported(model, tmp_path):
    import onnxruntime

    open_clap.save(model, tmp_path / "saved")
    waveform = torch.randn(2, 16000) / 10
    expected = model.embed_audio([*waveform], sample_rate=16000)
    loaded = open_clap.load(tmp_path / "saved")
    assert torch.equal(loaded.embed_audio([*waveform], sample_rate=16000), expected)
    open_clap.export_model(loaded, tmp_path / "onnx", "onnx")
    session = onnxruntime.InferenceSession(tmp_path / "onnx/audio.onnx")
    inputs = {"waveform": waveform.numpy(), "lengths": torch.tensor([16000, 16000]).numpy()}
    torch.testing.assert_close(
        torch.tensor(session.run(None, inputs)[0]), expected, atol=1e-4, rtol=0
    )


def test_an_odd_head_is_refused():
    with pytest.raises(InputError, match="even --audio-width / --audio-heads"):
        tiny_model(amodel="patch-transformer", audio_width=36)


@pytest.mark.parametrize("samples", [16000, 7100, 900])
def test_only_the_kept_patches_log_mels_are_computed(model, samples):
    lengths, seen = LENGTHS.clamp(max=samples), []
    waveform = torch.randn(5, samples) * (torch.arange(samples) < lengths[:, None])
    places = [torch.arange(-(-(length // 160 + 1) // 4))[1::2] for length in lengths.tolist()]
    kept = torch.stack([F.pad(some, (0, 13 - len(some)), value=-1) for some in places])
    model.audio_tower.front_end.register_forward_hook(lambda *given: seen.append(given[2].shape[1]))
    found, expected = (
        model.audio_tower(model.audio_input(waveform, lengths, None, None, one)._replace(kept=kept))
        for one in (kept, None)
    )
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    assert seen[0] <= min(13 * 4, seen[1] + 3)
