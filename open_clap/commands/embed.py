"""`open-clap embed`, for audio files and for text. `training.embed` takes tables and shards."""

import json
from functools import partial
from pathlib import Path
from typing import Any
from unicodedata import normalize

import torch

from open_clap.atomic import writable_file
from open_clap.devices import working_device
from open_clap.embedding_file import SUFFIXES, write_embeddings
from open_clap.errors import InputError
from open_clap.files import each_usable, embed_files, find_audio, require_some_usable
from open_clap.weights.loading import load


def run(
    pretrained: str,
    device: str,
    batch_size: int | None,
    files: list[str],
    output: str,
    window: float | None,
    hop: float | None,
    precision: str = "fp32",
    kernels: bool = False,
    trust_code: bool = False,
    truncate_dim: int | None = None,
    text: list[str] | None = None,
) -> dict[str, Any]:
    # Among audio files, as in `clips/*`, a .txt file is skipped like any other that is not audio.
    listed = files if all(file.lower().endswith(".txt") for file in files) else []
    texts = [*(text or ()), *(line for file in listed for line in _lines(Path(file)))]
    paths = [] if listed else find_audio(files)
    if bool(paths) == bool(texts) or (texts and (window or hop)):
        raise InputError("give audio or text to embed, and not both; --window is for audio")
    target = writable_file(output, "--output", SUFFIXES)
    model = load(pretrained, device=working_device(device), kernels=kernels, trust_code=trust_code)
    model.truncate(truncate_dim)
    skipped: list[str] = []
    arrays: dict[str, Any] = {}
    with torch.autocast(model.device.type, torch.bfloat16, enabled=precision == "bf16"):
        if texts:
            found = [("", model.embed_text(texts, batch_size=batch_size).cpu())]
        elif window is None and hop is None:
            embedded = embed_files(model, paths, batch_size, skipped)
            found = [(path, row[None].cpu()) for path, row in embedded]
        else:
            over_time = partial(
                model.embed_windows, window_seconds=window, hop_seconds=hop, batch_size=batch_size
            )
            windows = list(each_usable(paths, (partial(over_time, p) for p in paths), skipped))
            found = [(path, some.embeddings.cpu()) for path, some in windows]
            arrays["starts"] = [at for _, some in windows for at in some.starts.tolist()]
    if paths:
        require_some_usable(paths, skipped)

    names = {"texts": texts} if texts else {"paths": [path for path, rows in found for _ in rows]}
    arrays = {**names, **arrays, "embeddings": torch.cat([rows for _, rows in found]).numpy()}
    write_embeddings(target, arrays)
    count, dim = arrays["embeddings"].shape
    return {"output": output, "num_embeddings": count, "dim": dim, "skipped": skipped}


def _lines(path: Path) -> list[str]:
    """Read a text from each line that is not blank."""
    try:
        content = path.read_bytes()
        lines = content.decode(json.detect_encoding(content)).replace("\r", "\n").split("\n")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 or UTF-16 text: save it in UTF-8") from error
    if not (texts := [normalize("NFC", line.strip()) for line in lines if line.strip()]):
        raise InputError(f"{path} has no text")
    return texts
