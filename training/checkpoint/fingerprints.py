"""Fingerprint what a run learns from besides its settings and its texts: audio, weights and code.

None depends on where its files lie. An empty one means unknown, and matches any other.
"""

import ast
import hashlib
import sys
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from open_clap.audio.excerpt import Excerpt
from open_clap.errors import InputError
from open_clap.plugins import definition_of, is_plugin, source_file
from open_clap.weights.base_weights import fingerprint
from open_clap.weights.locate import open_pretrained
from training.data.source import Source

CLIPS_SAMPLED, BYTES_SAMPLED = 64, 16384
UNKNOWN = ""


def of_audio(sources: Iterable[Source]) -> list[str]:
    """Hash the middle of some of each source's files, which costs the same for any corpus."""
    return [
        _of_middle(source.item(index).audio)
        for source in (one.stored() for one in sources)
        if source.is_indexed
        for index in range(0, len(source), -(-len(source) // CLIPS_SAMPLED))
    ]


def of_weights(source: str | None) -> str:
    """Hash the tensors of anything that `--pretrained` takes, unless that is gone."""
    with suppress(InputError):
        return fingerprint(open_pretrained(source).read()) if source else UNKNOWN
    return UNKNOWN


def of_code(given: Any) -> str:
    """Hash a user's tower or loss term, with the definitions in its file that it uses.

    Comments, layout and the rest of the file do not count.
    """
    if isinstance(given, str):
        path, name = source_file(given) if is_plugin(given) else None, given.rpartition(":")[2]
    else:
        defined = definition_of(given)
        path = getattr(sys.modules.get(defined.__module__), "__file__", None)
        name = defined.__name__
    try:
        definitions = _definitions(ast.parse(Path(path or "").read_bytes()))
    except (OSError, SyntaxError, ValueError):
        return UNKNOWN
    names = [name]
    for used in names:
        nodes = (node for one in definitions[used] for node in ast.walk(one))
        names += sorted({node.id for node in nodes if isinstance(node, ast.Name)} - {*names})
    code = "\n".join(ast.unparse(one) for used in names for one in definitions[used])
    return hashlib.sha256(code.encode()).hexdigest() if code else UNKNOWN


def _definitions(module: ast.Module) -> dict[str, list[ast.stmt]]:
    """List a file's top-level statements by the names that they define or change."""
    found: dict[str, list[ast.stmt]] = defaultdict(list)
    for statement in module.body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            found[statement.name].append(statement)
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            for node in (node for target in targets for node in ast.walk(target)):
                if isinstance(node, ast.Name):
                    found[node.id].append(statement)
    return found


def _of_middle(audio: Any) -> str:
    if not isinstance(audio, Excerpt) or isinstance(audio.file, bytes):
        return UNKNOWN
    with suppress(OSError):
        # A pipe or a device could make the read wait for ever.
        if (path := Path(audio.file)).is_file():
            offset, size = audio.place or (0, path.stat().st_size)
            with path.open("rb") as file:
                file.seek(offset + max(size - BYTES_SAMPLED, 0) // 2)
                return hashlib.sha256(file.read(min(size, BYTES_SAMPLED))).hexdigest()[:12]
    return UNKNOWN
