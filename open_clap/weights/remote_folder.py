"""Fetch a model folder from behind a URL: its small files at once, its weights when needed."""

import time
from contextlib import suppress
from pathlib import Path

from open_clap.atomic import writing_to
from open_clap.errors import InputError
from open_clap.io.cache import cache_folder, name_of, shared_cache
from open_clap.remote.connections import can_list, list_files
from open_clap.remote.files import AbsentError, download
from open_clap.remote.urls import within

TIMEOUT_SECONDS = 60
SMALL_SUFFIXES = (".json", ".txt", ".model")
# A web server lists no folder, so it is asked for each file that a model may have.
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("vocab.json", "vocab.txt", "merges.txt"),
)
OWN_FILES = (
    *("training.json", "audio/config.json", "audio/preprocessor_config.json", "text/config.json"),
    *(f"text/{name}" for name in TOKENIZER_FILES),
)
TRANSFORMERS_FILES = ("preprocessor_config.json", "processor_config.json", *TOKENIZER_FILES)


def download_file(url: str) -> Path:
    return download(url, shared_cache(cache_folder("downloads")), TIMEOUT_SECONDS, time.time())


def file_in(folder_url: str, name: str) -> Path:
    return download_file(within(folder_url, name))


def small_files(folder_url: str, is_own: bool) -> Path:
    """Return a local folder with links to a remote one's configs and tokenizer."""
    from filelock import FileLock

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
    with writing_to(folder), FileLock(folder / ".lock"):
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
