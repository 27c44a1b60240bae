"""Find out what a path or a name points to, and open it."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType

from open_clap.credentials import redacted
from open_clap.errors import InputError
from open_clap.formats import parse_json
from open_clap.huggingface import Location, split_revision
from open_clap.messages import first_line
from open_clap.remote.urls import file_name, is_url
from open_clap.weights import pe_av_import
from open_clap.weights.checkpoint import checkpoints_in, is_checkpoint
from open_clap.weights.folder import CONFIG_FILE, EMA_FOLDER, open_folder
from open_clap.weights.laion_import import open_laion
from open_clap.weights.pretrained import Pretrained
from open_clap.weights.remote_folder import download_file, file_in, small_files
from open_clap.weights.transformers_import import open_transformers

HUB_NAME = r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?"
WEIGHTS_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")
SMALL_FILES = ["*.json", "*.txt", "*.model"]


def open_pretrained(source: Location, ema: bool = False) -> Pretrained:
    """Open a run, model or checkpoint folder, a LAION file, a name on the Hub, or a URL."""
    name, path = str(source), Path(source).expanduser()
    if is_url(name) and not ema:
        return _open_url(name)
    if ema and (is_url(name) or not is_checkpoint(path)):
        if is_url(name) or not (path / EMA_FOLDER).is_dir():
            raise InputError(
                f"{redacted(name)} is no checkpoint, nor a finished run that had --ema-decay"
            )
        return open_pretrained(path / EMA_FOLDER)
    if path.is_file():
        return open_laion(name, path)
    if path.is_dir():
        folder = path / "model" if (path / "model" / CONFIG_FILE).is_file() else path
        if folder == path and (saved := checkpoints_in(path / "checkpoints")):
            raise InputError(
                f"the run {name} is not finished: resume it, or name a checkpoint such as "
                f"{saved[-1]}"
            )
        return _open_folder(name, folder, folder.joinpath, ema)
    if not re.fullmatch(HUB_NAME, name) or path.suffix in WEIGHTS_SUFFIXES:
        raise InputError(f"cannot load a model from {name}: no such file or folder")
    return _open_folder(name, None, partial(_file_from_hub, name))


def _open_url(url: str) -> Pretrained:
    if file_name(url).endswith(WEIGHTS_SUFFIXES):
        return open_laion(redacted(url), download_file(url))
    if url.startswith("hf://") and re.fullmatch(HUB_NAME, name := url[5:].rstrip("/")):
        return _open_folder(name, None, partial(_file_from_hub, name))
    is_own = b'"format_version"' in file_in(url, CONFIG_FILE).read_bytes()
    return _open_folder(redacted(url), small_files(url, is_own), partial(file_in, url))


def _open_folder(
    name: str, folder: Path | None, fetch: Callable[[str], Path], ema: bool = False
) -> Pretrained:
    """Open a model by its `config.json`. Without a `folder`, the files are on the Hub."""
    path = fetch(CONFIG_FILE)
    if not path.is_file():
        raise InputError(
            f"cannot load a model from {name}: it is neither a model folder (with {CONFIG_FILE}) "
            "nor the folder of a finished run (with model/)"
        )
    try:
        description = parse_json(path.read_bytes())
        if (family := description.get("model_type")) is None:
            return open_folder(name, folder or _small_files_from_hub(name), description, fetch, ema)
    except InputError:
        raise
    except (AttributeError, KeyError, OSError, TypeError, ValueError) as error:
        raise InputError(f"{path} does not describe an open_clap model: {error!r}") from error
    if family in pe_av_import.FAMILIES:
        return pe_av_import.open_pe_av(name, folder or name, description, fetch)
    if family != "clap":
        raise InputError(
            f"{name} is a {family} model, not a CLAP model; an encoder goes in --amodel or --tmodel"
        )
    return open_transformers(name, folder or name, description, fetch)


def _file_from_hub(name: str, file: str) -> Path:
    """Fetch one file by its name, as transformers does, so that its cache serves us offline too."""
    repository, revision = split_revision(name)
    with _hub(name) as hub:
        return Path(hub.hf_hub_download(repository, file, revision=revision))


def _small_files_from_hub(name: str) -> Path:
    repository, revision = split_revision(name)
    with _hub(name) as hub:
        return Path(
            hub.snapshot_download(repository, revision=revision, allow_patterns=SMALL_FILES)
        )


@contextmanager
def _hub(name: str) -> Iterator[ModuleType]:
    import huggingface_hub

    try:
        yield huggingface_hub
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot load a model from {name}: no such file or folder, and from the Hugging Face "
            f"Hub: {first_line(error)}"
        ) from error
