"""With the real packages, on local clips."""

import numpy as np
import pytest
import torch

import open_clap
from open_clap.audio.decode import read_audio
from tests.support.evaluations import read_csv
from tests.support.sounds import PITCHES


@pytest.fixture(scope="module")
def model(model_folder):
    return open_clap.load(model_folder)


def test_mteb_scores_a_task_as_classify_does(table, model, model_folder):
    import mteb
    from datasets import Dataset
    from mteb.abstasks.retrieval import AbsTaskRetrieval

    from open_clap.integrations.mteb import MTEBEncoder

    rows, labels = read_csv(table), [*PITCHES]
    clips = [read_audio(table.parent / row["audio"], 22050) for row in rows]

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

    result = mteb.evaluate(MTEBEncoder(model_folder), Tones(), cache=None, co2_tracker=False)
    cosines = model.embed_audio(clips, sample_rate=22050) @ model.embed_text(labels).T
    ranks = (cosines >= cosines[range(48), torch.arange(48) % 3][:, None]).sum(1)
    scores = result.task_results[0].scores["test"][0]
    assert scores["main_score"] == pytest.approx((ranks == 1).double().mean().item(), abs=1e-4)
    assert scores["mrr_at_3"] == pytest.approx((1 / ranks).mean().item(), abs=1e-4)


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
