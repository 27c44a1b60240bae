import numpy as np
import pytest
import torch

from open_clap import CLAP_Module
from open_clap.audio.decode import read_audio
from tests.support.models import FUSED
from tests.support.reference import CAPTIONS, cosines, some_recordings


@pytest.fixture(scope="module")
def module(published):
    published("roberta-base"), published(FUSED)
    module = CLAP_Module(device="cpu")
    assert not module.enable_fusion and module.model_cfg["audio_cfg"]["model_name"] == "tiny"
    module.load_ckpt(FUSED)
    assert module.enable_fusion
    return module


def test_files_and_arrays_are_rounded_to_16_bits_but_tensors_are_not(module, fused, recordings):
    paths = some_recordings(recordings)[2:]
    clips = [read_audio(path, 48000) for path in paths]
    from_files = module.get_audio_embedding_from_filelist(x=paths, use_tensor=False)
    assert isinstance(from_files, np.ndarray) and from_files.dtype == np.float32
    np.testing.assert_array_equal(from_files, module.get_audio_embedding_from_data(x=clips))

    quiet = clips[1][None, :96000] / 1000
    rounded = (quiet * 32767).astype("int16") / np.float32(32767)
    found = module.get_audio_embedding_from_data(quiet)
    np.testing.assert_allclose(found, fused.embed_audio(rounded, sample_rate=48000), atol=1e-5)
    exact = module.get_audio_embedding_from_data(torch.from_numpy(quiet), use_tensor=True)
    torch.testing.assert_close(exact, fused.embed_audio(quiet, sample_rate=48000))
    assert exact.requires_grad and cosines(found, exact)[0] < 0.99


def test_text(module, fused):
    tokens = module.tokenizer(CAPTIONS[:1])
    assert tokens["input_ids"].tolist() == [[0, 9946, 2] + [1] * 74]
    assert tokens["attention_mask"].tolist() == [[1] * 3 + [0] * 74]
    expected = fused.embed_text(CAPTIONS)
    np.testing.assert_array_equal(module.get_text_embedding(CAPTIONS), expected)
    with_gradients = module.get_text_embedding(CAPTIONS, use_tensor=True)
    assert with_gradients.requires_grad
    torch.testing.assert_close(with_gradients, expected, atol=1e-5, rtol=0)
    own = module.get_text_embedding(["ignored"], tokenizer=lambda texts: tokens)
    np.testing.assert_allclose(own, expected[:1], atol=1e-5)
