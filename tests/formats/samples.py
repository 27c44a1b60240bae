"""Write what a release writes, for later ones to open: `python -m tests.formats.samples FOLDER`.

Run this once for each new format version, into a new folder. The older ones never change.
"""

import hashlib
import json
import os
import shutil
import string
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import open_clap
from open_clap.towers.htsat import HTSAT
from open_clap.towers.registry import AUDIO_FAMILIES, AUDIO_TOWERS
from tests.support import evaluations
from tests.support.models import unsettle
from tests.support.runs import column, pretrain
from tests.support.sounds import tone, write_wav
from training.jobs.pack import pack_source
from training.settings.flags import parse_settings

AUDIO_TOWERS["HTSAT-pico"] = partial(HTSAT, width=4, depths=(2, 1, 1, 1))

FRONT_END = {"sample_rate": 8000, "clip_seconds": 0.25, "fft_samples": 256, "hop_samples": 128}
FRONT_END |= {"fmax": 4000, "mels": 16}
FRONT_END_FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in FRONT_END.items()]
RUN = """--amodel spectrogram-transformer --audio-width 8 --audio-depth 1 --audio-heads 2
--tmodel text-transformer --text-width 8 --text-depth 1 --text-heads 2 --embed-dim 8
--train-data shards features --global-batch-size 4 --max-steps 8 --save-every 3 --log-every 1
--optimizer muon --lr 0.02 --warmup 2 --ema-decay 0.5 --device cpu --precision fp32 --workers 0
--output run"""
MODELS = ("model", "fused-model", "run/checkpoints/step_000000003")
# Too large to keep, so just their tensors' names and shapes are.
FULL_SIZE = {
    "HTSAT-base": {"amodel": "HTSAT-base", "enable_fusion": True, "fusion_type": "iaff_1d"},
    "PANN-14": {"amodel": "PANN-14", "enable_fusion": True, "fusion_type": "iaff_2d"},
}
# A model keeps these encoders' tensors under the names that transformers gives them.
ENCODERS = [*AUDIO_FAMILIES, "bart", "bert", "distilbert", "gpt2", "roberta", "t5", "xlm-roberta"]


def train():
    pretrain(parse_settings([*FRONT_END_FLAGS, *RUN.split()]))
    return column(Path("run"), "loss")


def train_lora():
    lora = "--lora-rank 2 --optimizer adamw --ema-decay none --output lora-run"
    pretrain(parse_settings([*FRONT_END_FLAGS, *RUN.split(), *lora.split()]))
    return column(Path("lora-run"), "loss")


def embeddings(source, **options):
    model, sounds = open_clap.load(source, **options), [tone(500, s, 8000) for s in (0.2, 1)]
    rows = model.embed_audio(sounds, sample_rate=8000), model.embed_text("a low hum")
    return torch.cat(rows).flatten().tolist()


def frame_logits(source):
    scores = open_clap.load(source).frame_scores(tone(500, 1, 8000), "a hum", sample_rate=8000)[1]
    return scores.logit().flatten().tolist()


def probabilities(source):
    return open_clap.load_probe(source).classify(tone(500, 0.2, 8000), sample_rate=8000)


def layout(name):
    text = {"tmodel": "transformer", "tokenizer": "bytes", "clap_mlploss": True}
    text["text_max_length"] = 77  # The release's default.
    with torch.device("meta"):
        return _digest(open_clap.create_model(open_clap.model_config(**FULL_SIZE[name], **text)))


def encoder_layout(family):
    from transformers import AutoConfig, AutoModel

    with torch.device("meta"):
        return _digest(AutoModel.from_config(AutoConfig.for_model(family)))


def _digest(model):
    shapes = sorted((key, [*value.shape]) for key, value in model.state_dict().items())
    return hashlib.sha256(json.dumps(shapes).encode()).hexdigest()


def _write_data():
    rows = ["audio,caption,label"]
    for clip in range(6):
        write_wav(f"{clip}.wav", tone(300 + 500 * clip, 0.1 + 0.05 * clip, 8000), 8000)
        rows.append(f"{clip}.wav,tone {clip},{'low' if clip < 3 else 'high'}")
    Path("tones.csv").write_text("\n".join(rows))
    settings = parse_settings([*FRONT_END_FLAGS, "--workers=0"])
    for folder, form in {"shards": "original", "features": "features"}.items():
        pack_source(
            settings.data, settings.model.front_end, "tones.csv", Path(folder), form, 512, None
        )


def _write_fused_model():
    from transformers import RobertaConfig, RobertaModel, RobertaTokenizer

    tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "Ġ", *string.ascii_lowercase]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    RobertaTokenizer(vocab=vocabulary, merges=[]).save_pretrained("letters")
    size = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    size |= {"num_hidden_layers": 1, "vocab_size": len(tokens), "max_position_embeddings": 80}
    RobertaModel(RobertaConfig(**size)).save_pretrained("letters")
    towers = {"amodel": "HTSAT-pico", "tmodel": "letters", "text_pooling": "pooler"}
    config = open_clap.model_config(**FRONT_END, **towers, enable_fusion=True, embed_dim=8)
    open_clap.save(unsettle(open_clap.create_model(config)), "fused-model")


def _write_all():
    torch.manual_seed(0)
    _write_data()
    _write_fused_model()
    expected = {"losses": train(), "average": embeddings("run", ema=True)}
    Path("run/model").rename("model")
    # As if the run had been killed after its first checkpoint.
    for path in ["run/model-ema", *sorted(Path("run/checkpoints").iterdir())[1:]]:
        shutil.rmtree(path)
    probe = "--pretrained model --train-data shards --val-data shards --lp-freeze --max-steps 20"
    evaluations.run("linear_probe", f"{probe} --output probed")
    Path("probed/model").rename("probe")
    expected |= {name: embeddings(name) for name in MODELS} | {"probe": probabilities("probe")}
    expected |= {name: layout(name) for name in FULL_SIZE}
    expected["encoders"] = {family: encoder_layout(family) for family in ENCODERS}
    Path("expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    with TemporaryDirectory() as scratch:
        os.chdir(scratch)
        _write_all()
        unwanted = ("*.wav", "*.csv", "*.html", "*.log", "struct.txt", ".lock", ".0*")
        shutil.copytree(".", target, ignore=shutil.ignore_patterns(*unwanted, "letters", "probed"))
