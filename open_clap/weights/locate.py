"""Find weights on disk, on the Hub or behind a URL, and open them by their format."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import ModuleType

from open_clap.errors import InputError
from open_clap.huggingface import Location, split_revision
from open_clap.io.atomic import writing_to
from open_clap.io.cache import cache_folder, name_of, shared_cache
from open_clap.io.claims import locked
from open_clap.io.connections import TIMEOUT_SECONDS, can_list, hub_timeout, list_files
from open_clap.io.formats import parse_json
from open_clap.io.remote import AbsentError, download
from open_clap.io.urls import file_name, is_url, redacted, within
from open_clap.messages import first_line
from open_clap.weights import transformers_import
from open_clap.weights.checkpoint import checkpoints_in, is_checkpoint
from open_clap.weights.folder import CONFIG_FILE, EMA_FOLDER, open_folder
from open_clap.weights.laion_import import open_laion
from open_clap.weights.onnx_import import open_onnx
from open_clap.weights.pretrained import Pretrained
from open_clap.weights.transformers_import import open_transformers

# ---- Fetch a model folder from behind a URL: its small files at once, its weights when needed.

SMALL_SUFFIXES = (".json", ".txt", ".model")
# A web server lists no folder, so it is asked for each file that a model may have.
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("vocab.json", "vocab.txt", "merges.txt"),
)
OWN_FILES = (
    *("training.json", "history.json"),
    *("audio/config.json", "audio/preprocessor_config.json", "text/config.json"),
    *(f"text/{name}" for name in TOKENIZER_FILES),
)
TRANSFORMERS_FILES = ("preprocessor_config.json", "processor_config.json", *TOKENIZER_FILES)


def download_file(url: str) -> Path:
    return download(url, shared_cache(cache_folder("downloads")), TIMEOUT_SECONDS, time.time())


def file_in(folder_url: str, name: str) -> Path:
    return download_file(within(folder_url, name))


def small_files(folder_url: str, is_own: bool) -> Path:
    """Return a local folder with links to a remote one's configs and tokenizer."""
    names: tuple[str, ...] = ("config.json", *(OWN_FILES if is_own else TRANSFORMERS_FILES))
    if can_list(folder_url):
        # With no network, the copies of the usual files will do.
        with suppress(InputError):
            depth = folder_url.rstrip("/").count("/") + 1
            urls = list_files(within(folder_url, "**"), TIMEOUT_SECONDS)
            names = tuple(url.split("/", depth)[-1] for url in urls if url.endswith(SMALL_SUFFIXES))
    cache = shared_cache(cache_folder("downloads"))
    folder = cache.folder / name_of("model", within(folder_url, "config.json"))
    cache.hold(folder.name)
    with writing_to(folder), locked(folder / ".lock"):
        gone = {path for path in folder.rglob("*") if path.is_symlink()}
        for name in (name for name in names if ".." not in Path(name).parts):
            try:
                copy = file_in(folder_url, name)
            except AbsentError:
                continue
            except InputError as error:
                # A bucket that may not be listed says this of a file that it lacks.
                if "HTTP 403" not in str(error):
                    raise
                continue
            if not (link := folder / name).is_symlink():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(copy)
            gone.discard(link)
        for link in gone:
            link.unlink()
    return folder


# ---- Find out what a path or a name points to, and open it.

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
    if (path / "audio.onnx").is_file():
        return open_onnx(name, path)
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
            return open_folder(
                name,
                folder or _small_files_from_hub(name),
                description,
                fetch,
                open_pretrained,
                ema,
            )
    except InputError:
        raise
    except (AttributeError, KeyError, OSError, TypeError, ValueError) as error:
        raise InputError(f"{path} does not describe an open_clap model: {error!r}") from error
    if family in transformers_import.FAMILIES:
        return transformers_import.open_pe_av(name, folder or name, description, fetch)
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
        with hub_timeout(TIMEOUT_SECONDS):
            yield huggingface_hub
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot load a model from {name}: no such file or folder, and from the Hugging Face "
            f"Hub: {first_line(error)}"
        ) from error
