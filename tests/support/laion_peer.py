"""Run the laion-clap package as a black box. This imports nothing of ours.

python laion_peer.py record                 # prints the content of laion_outputs.json
python laion_peer.py save|load CASE FILE    # prints embeddings, of a new model or of FILE
"""

import hashlib
import json
import sys
import zlib
from contextlib import redirect_stdout

import numpy as np
import torch

FUSIONS = [f"{m}_{n}d" for n in (1, 2) for m in ("daf", "aff", "iaff")] + ["channel_map"]
AUDIO_CASES = ["HTSAT-tiny", "HTSAT-tiny-win-1536", "PANN-14", "PANN-14-fmax-18k"]
AUDIO_CASES += [f"{tower} {fusion}" for tower in ("HTSAT-tiny", "PANN-14") for fusion in FUSIONS]
WHOLE_CASES = [
    "HTSAT-tiny iaff_2d roberta",
    "PANN-14-tiny-transformer - transformer",
    "PANN-6 - bart",
]
TEXTS = ["rain", "A dog barks twice, far away"]
CONSTANTS = ("extractor", "attn_mask", "_index", "num_batches_tracked")


def parse(case):
    """A case is a tower, then optionally a type of fusion or a dash, then a text tower."""
    amodel, fusion, tmodel = (*case.split(), *["-", "roberta"][len(case.split()) - 1 :])
    return amodel, None if fusion == "-" else fusion, tmodel


def fill(name, value):
    """Give a tensor values that only its name and shape decide."""
    if any(part in name for part in CONSTANTS):
        return
    random = np.random.RandomState(zlib.crc32(name.encode()))
    # A prime period keeps the large tensors cheap without repeating their rows.
    noise = torch.from_numpy(np.resize(random.uniform(-1, 1, 100003).astype("f"), value.shape))
    if value.ndim > 1:
        value.copy_(noise * (4 / value[0].numel()) ** 0.5)
    else:
        value.copy_(noise * 0.2 + name.endswith(("weight", "running_var")))
        value *= 100 if name.endswith("bn0.running_var") else 1


def waveforms():
    noise = np.random.RandomState(0).normal(0, 0.1, (2, 480000))
    return torch.tensor(noise * np.sin(np.arange(480000) / [[9000], [700]]), dtype=torch.float32)


def views():
    """Of a long clip and a short one."""
    noise = np.random.RandomState(0).normal(0, 10, (2, 4, 1001, 64))
    noise[0] += np.array([0, 20, -20, 10])[:, None, None]
    noise[1] = noise[1, 0]
    return torch.tensor(noise, dtype=torch.float32), torch.tensor([True, False])


def digest(state):
    shapes = sorted((name, *value.shape) for name, value in state.items())
    return hashlib.sha256(json.dumps(shapes).encode()).hexdigest()


def create(case):
    from laion_clap.clap_module import create_model

    amodel, fusion, tmodel = parse(case)
    options = {"enable_fusion": bool(fusion), "fusion_type": fusion or "None"}
    return create_model(amodel, tmodel, precision="fp32", device="cpu", **options)[0].eval()


def record():
    audio = {}
    for case in AUDIO_CASES:
        model = create(case)
        for name, value in model.state_dict().items():
            if name.startswith("audio_branch"):
                fill(name, value)
        inputs = dict(zip(("mel_fusion", "longer"), views(), strict=True), waveform=waveforms())
        rows = model.audio_branch(inputs, device="cpu")["embedding"]
        audio[case] = [
            round(value, 5) for value in rows.unflatten(1, (4, -1)).sum(2).flatten().tolist()
        ]
    return {"audio": audio, "layouts": {c: digest(create(c).state_dict()) for c in WHOLE_CASES}}


def embed(action, case, path):
    import laion_clap
    from transformers import AutoTokenizer

    amodel, fusion, tmodel = parse(case)
    module = laion_clap.CLAP_Module(bool(fusion), "cpu", amodel, tmodel).eval()
    if action == "save":
        for name, value in module.model.state_dict().items():
            if value.ndim == 1 and name.startswith("audio_branch"):
                fill(name, value)
        state = {f"module.{name}": value for name, value in module.model.state_dict().items()}
        torch.save({"epoch": 1, "name": "random", "state_dict": state}, path)
    else:
        module.load_ckpt(path, verbose=False)
    # It would use RoBERTa's tokenizer whatever the tower.
    words = AutoTokenizer.from_pretrained(
        "bert-base-uncased" if tmodel == "bert" else "roberta-base"
    )

    def tokenizer(texts):
        return words(texts, padding="max_length", max_length=77, return_tensors="pt")

    text = module.get_text_embedding(TEXTS, tokenizer=tokenizer)
    audio = module.get_audio_embedding_from_data(waveforms().numpy()[:, :150000])
    return {"audio": audio.tolist(), "text": text.tolist()}


if __name__ == "__main__":
    action, *arguments = sys.argv[1:]
    del sys.argv[1:]
    with torch.no_grad(), redirect_stdout(sys.stderr):
        result = record() if action == "record" else embed(action, *arguments)
    print(json.dumps(result))
