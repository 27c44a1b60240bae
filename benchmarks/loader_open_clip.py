"""Print the samples per second of one epoch of open_clip's loader. Runs in its own environment."""

import sys
import time
from pathlib import Path

import open_clip
from open_clip.audio.transform import make_audio_preprocess
from open_clip_train.audio_data import get_wds_audio_dataset
from open_clip_train.params import parse_args

MODEL = "CLAP-HTSAT-tiny-Roberta-base"


def main() -> None:
    shards = "::".join(map(str, sorted(Path(sys.argv[1]).glob("*.tar"))))
    flags = "--dataset-type webdataset-audio --batch-size 32 --workers 0"
    arguments = parse_args(["--train-data", shards, *flags.split()])
    arguments.world_size, arguments.rank, arguments.distributed = 1, 0, False
    preprocess = make_audio_preprocess(open_clip.get_model_config(MODEL)["audio_cfg"])
    traits = open_clip.get_model_traits(open_clip.create_model(MODEL, pretrained_text=False))
    tokenizer = open_clip.get_tokenizer(MODEL)
    data = get_wds_audio_dataset(
        arguments, preprocess, is_train=True, tokenizer=tokenizer, model_traits=traits
    )
    # To warm up. The timed epoch starts afresh, so that it includes filling the shuffle buffer.
    next(iter(data.dataloader))
    started = time.perf_counter()
    samples = 32 * sum(1 for _ in data.dataloader)
    print(round(samples / (time.perf_counter() - started), 1))


if __name__ == "__main__":
    main()
