"""With the real packages, on local clips."""

import json

import numpy as np
import pytest
import torch
from scipy.io import wavfile

import open_clap
from open_clap.audio.arrays import waveform_of
from open_clap.audio.decode import read_audio
from tests.support.evaluations import read_csv
from tests.support.models import tiny_model, unsettle
from tests.support.sounds import PITCHES


@pytest.fixture(scope="module")
def model(model_folder):
    return open_clap.load(model_folder)


@pytest.fixture(scope="module")
def clips(table):
    return [read_audio(table.parent / row["audio"], 22050) for row in read_csv(table)]


@pytest.fixture(scope="module")
def evaluate(table, clips):
    """Have MTEB rank the labels for each clip, and return its scores."""
    import mteb
    from datasets import Dataset
    from mteb.abstasks.retrieval import AbsTaskRetrieval

    rows, labels = read_csv(table), [*PITCHES]

    class Tones(AbsTaskRetrieval):
        metadata = mteb.get_task("ClothoA2TRetrieval.v2").metadata.model_copy(
            update={"name": "Tones", "eval_splits": ["test"], "main_score": "recall_at_1"}
        )

        def load_data(self, *_, **__):
            audio = [{"array": clip, "sampling_rate": 22050} for clip in clips]
            split = {
                "queries": Dataset.from_dict({"id": [*map(str, range(48))], "audio": audio}),
                "corpus": Dataset.from_dict({"id": labels, "text": labels}),
                "relevant_docs": {str(n): {row["label"]: 1} for n, row in enumerate(rows)},
                "top_ranked": None,
            }
            self.dataset, self.data_loaded = {"default": {"test": split}}, True

    def scores(encoder, **options):
        result = mteb.evaluate(encoder, Tones(), cache=None, co2_tracker=False, **options)
        return result.task_results[0].scores["test"][0]

    return scores


@pytest.mark.parametrize("has_mlps", [False, True])
def test_mteb_scores_a_task_as_the_model_does(evaluate, clips, tmp_path, has_mlps):
    from open_clap.integrations.mteb import MTEBEncoder

    open_clap.save(model := unsettle(tiny_model(clap_mlploss=has_mlps)), tmp_path / "model")
    scores = evaluate(MTEBEncoder(tmp_path / "model"), prediction_folder=tmp_path)
    audio, texts = model.embed_audio(clips, sample_rate=22050), model.embed_text([*PITCHES])
    expected = model.similarities(audio, texts).detach()
    assert torch.allclose(expected, audio @ texts.T, atol=0.01) != has_mlps
    found = json.loads((tmp_path / "Tones_predictions.json").read_text())["default"]["test"]
    matrix = [[found[str(clip)][label] for label in PITCHES] for clip in range(48)]
    np.testing.assert_allclose(matrix, expected, atol=1e-5)
    ranks = (expected >= expected[range(48), torch.arange(48) % 3][:, None]).sum(1)
    assert scores["main_score"] == pytest.approx((ranks == 1).double().mean().item(), abs=1e-4)
    assert scores["mrr_at_3"] == pytest.approx((1 / ranks).mean().item(), abs=1e-4)


def test_mtebs_revision_changes_with_all_that_decides_the_scores(model_folder, clips):
    from open_clap.integrations.mteb import MTEBEncoder

    def revision(**settings):
        return MTEBEncoder(model_folder, **settings).mteb_model_meta.revision

    encoder = MTEBEncoder(model_folder)
    encoder.encode([{"audio": clips[:1]}, {"text": ["a hum"]}])
    assert encoder.mteb_model_meta.revision == revision()
    encoder.model.audio_projection[0].weight.data += 1
    changed = [{}, {"data_filling": "repeat"}, {"fmin": 99}, {"truncate_dim": 8}]
    assert len({encoder.mteb_model_meta.revision, *(revision(**one) for one in changed)}) == 5


def test_sentence_transformers_never_takes_a_path_for_text(table, model):
    from open_clap.integrations.sentence_transformers import as_sentence_transformer

    wrapped, path = as_sentence_transformer(model, device="cpu"), table.parent / "0.wav"
    cell = {"bytes": path.read_bytes(), "path": "0.wav"}
    for given in (path, [path], [{"audio": path}], [cell]):
        np.testing.assert_allclose(
            np.atleast_2d(wrapped.encode(given)), model.embed_audio(path), atol=1e-5
        )
    for mistyped in ("absent.flac", path.with_name("O.wav"), str(path.with_suffix(".wvv"))):
        with pytest.raises((open_clap.InputError, open_clap.AudioError), match=r"(?i)no such file"):
            wrapped.encode([mistyped])
    found = wrapped.encode([{"text": "bark.wav"}, "a cat and/or a dog"])
    np.testing.assert_allclose(
        found, model.embed_text(["bark.wav", "a cat and/or a dog"]), atol=1e-5
    )


def test_integers_from_a_data_set_are_scaled_as_a_files_are(table):
    rate, samples = wavfile.read(path := table.parent / "0.wav")
    front_end = open_clap.FrontEndConfig(sample_rate=rate, fmax=rate / 2)
    found = waveform_of({"array": samples, "sampling_rate": rate}, front_end)
    np.testing.assert_allclose(found, read_audio(path, rate), atol=1e-6)


def test_sentence_transformers_loads_embeds_and_trains_it(table, model, tmp_path):
    from sentence_transformers import SentenceTransformer

    open_clap.export_model(model, tmp_path / "st", "sentence-transformers")
    wrapped = SentenceTransformer(str(tmp_path / "st"), trust_remote_code=True, device="cpu")
    files, texts = sorted(map(str, table.parent.glob("?.wav"))), ["a hum", "a very high whistle"]
    arrays = [{"array": read_audio(file, 16000), "sampling_rate": 16000} for file in files]
    assert max(len(one["array"]) for one in arrays) > model.config.front_end.clip_samples
    for given in (files, arrays):
        np.testing.assert_allclose(wrapped.encode(given), model.embed_audio(files), atol=1e-5)
    np.testing.assert_allclose(wrapped.encode(texts), model.embed_text(texts), atol=1e-5)
    assert wrapped.get_embedding_dimension() == 16
    assert torch.equal(open_clap.load(tmp_path / "st").embed_text(texts), model.embed_text(texts))

    audio, text = (wrapped(wrapped.preprocess(x))["sentence_embedding"] for x in (files[:2], texts))
    (audio * text).sum().backward()
    assert all(one.grad.any() for one in wrapped.parameters() if one.ndim == 2)
