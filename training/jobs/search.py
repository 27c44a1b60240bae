"""Answer `open-clap search`, from a library or from a folder of audio."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from open_clap.devices import working_device
from open_clap.errors import InputError, flag
from open_clap.events import clock
from open_clap.files import find_audio
from open_clap.messages import printable
from open_clap.search.folder import SearchIndex
from open_clap.search.library import Library
from open_clap.search.manifest import is_library
from open_clap.weights.loading import load
from training.data.sources.formats.conditions import Condition
from training.jobs.embed import read_lines

OF_LIBRARIES = ("queries", "where", "label")
OF_FOLDERS = ("truncate_dim", "cache", "batch_size")


def search_anything(folder: str, query: list[str], **options: Any) -> dict[str, Any]:
    in_library = is_library(Path(folder).expanduser())
    for name in OF_FOLDERS if in_library else OF_LIBRARIES:
        if options.pop(name):
            kind = "a folder of audio" if in_library else "a library, which `open-clap index` makes"
            raise InputError(f"{flag(name)} is for {kind}")
    if in_library:
        return _search_library(folder, query, **options)
    # A mistyped folder is found before the model is loaded.
    find_audio([folder])
    if not options["pretrained"]:
        raise InputError(f"give --pretrained: {folder} is no library, which would know its model")
    if len(query) != 1:
        raise InputError("give one query, in quotes; only a library takes several")
    return _search_folder(folder, query[0], **options)


def _search_folder(
    folder: str,
    query: str,
    pretrained: str,
    device: str,
    trust_code: bool,
    top: int,
    moments: bool,
    prompt: list[str],
    truncate_dim: int | None,
    cache: str | None,
    batch_size: int | None,
) -> dict[str, Any]:
    if prompt and not moments:
        raise InputError(
            "--prompt is for --moments, or a library: otherwise the query is used as it is"
        )
    model = load(pretrained, device=working_device(device), trust_code=trust_code)
    index = SearchIndex(model.truncate(truncate_dim), folder, cache=cache, batch_size=batch_size)
    hits = index.moments(query, top, prompt=prompt) if moments else index.search(query, top)
    counts = {"num_files": index.num_files, "num_cached": index.num_cached}
    method = index.scorer.method if moments else {}
    return {"results": _shown(hits), **counts, "skipped": index.skipped, **method}


def _search_library(
    folder: str,
    given: list[str],
    pretrained: str | None,
    device: str,
    trust_code: bool,
    top: int,
    moments: bool,
    prompt: list[str],
    queries: str | None,
    where: list[str],
    label: str | None,
) -> dict[str, Any]:
    if not (asked := [*given, *(read_lines(Path(queries)) if queries else ())]):
        raise InputError("give a query, or --queries")
    library = Library(folder, pretrained, device=working_device(device), trust_code=trust_code)
    options: dict[str, Any] = {
        "where": selection(library, where),
        "moments": moments,
        "prompt": prompt,
    }
    if not label:
        found = library.search_many(asked, top, **options)
    elif library.marks(label):
        found = [library.search(one, top, label=label, **options) for one in asked]
    else:
        raise InputError(f"no clip of {folder} has a mark for {label!r}")
    if len(asked) == 1 and not queries:
        return {"results": _shown(found[0]), "num_files": len(library)}
    answers = []
    for query, hits in zip(asked, found, strict=True):
        print(printable(query), file=sys.stderr)
        answers.append({"query": query, "results": _shown(hits)})
    return {"queries": answers, "num_files": len(library)}


def selection(library: Library, where: Sequence[str]) -> np.ndarray | None:
    """Say which clips (clips,) meet conditions such as `site=north`; None if there are none."""

    def meeting(condition: Condition) -> np.ndarray:
        # Of a clip with several labels, none may be the unwanted one.
        if condition.sign == "!=":
            return ~meeting(replace(condition, sign="="))
        name = condition.column
        return library.select(name, lambda cell: condition.holds({name: cell}))

    try:
        chosen = [meeting(Condition.parse(text)) for text in where]
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"cannot select clips by {' and '.join(where)}: {error}") from error
    return np.logical_and.reduce(chosen) if chosen else None


def _shown(hits: Sequence[Any]) -> list[dict[str, Any]]:
    """Print the hits for a person, and return them for the JSON."""
    results = [hit._asdict() for hit in hits]
    for hit in results:
        when = f"{clock(hit['onset'])} to {clock(hit['offset'])}  " if "onset" in hit else ""
        print(f"{hit['score']:6.3f}  {when}{printable(hit['path'])}", file=sys.stderr)
    return results
