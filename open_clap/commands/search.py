"""`open-clap search`."""

import sys
from typing import Any

from open_clap.devices import working_device
from open_clap.errors import InputError
from open_clap.events import clock
from open_clap.files import find_audio
from open_clap.messages import printable
from open_clap.search import SearchIndex
from open_clap.weights.loading import load


def run(
    pretrained: str,
    device: str,
    batch_size: int | None,
    folder: str,
    query: str,
    top: int,
    cache: str | None,
    trust_code: bool = False,
    moments: bool = False,
    prompt: list[str] | None = None,
    truncate_dim: int | None = None,
) -> dict[str, Any]:
    if prompt and not moments:
        raise InputError("--prompt is for --moments: otherwise the query is used as it is")
    # A mistyped folder is found before the model is loaded.
    find_audio([folder])
    model = load(pretrained, device=working_device(device), trust_code=trust_code)
    index = SearchIndex(model.truncate(truncate_dim), folder, cache=cache, batch_size=batch_size)
    hits = index.moments(query, top, prompt=prompt or ()) if moments else index.search(query, top)
    results = [hit._asdict() for hit in hits]
    for hit in results:
        when = f"{clock(hit['onset'])} to {clock(hit['offset'])}  " if moments else ""
        print(f"{hit['score']:6.3f}  {when}{printable(hit['path'])}", file=sys.stderr)
    counts = {"num_files": index.num_files, "num_cached": index.num_cached}
    method = index.scorer.method if moments else {}
    return {"results": results, **counts, "skipped": index.skipped, **method}
