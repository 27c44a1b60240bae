"""The files that `embed` writes: NumPy's .npz, or Parquet."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from open_clap.errors import InputError
from open_clap.io.cache import name_of
from open_clap.io.claims import EMBEDDINGS, replacing
from open_clap.messages import first_line, valid_unicode
from open_clap.model import CLAP
from open_clap.weights.checkpoint import fingerprint

ROWS_AT_ONCE = 8192


class EmbeddingFile(NamedTuple):
    rows: np.ndarray
    space: str | None
    """The `embedding_space` of the model that made them, if the file says."""


def embedding_space(model: CLAP) -> str:
    """Hash the weights and settings of a model's audio side, which must match for a comparison."""
    own = ("audio_tower.", "audio_projection.")
    weights = {name: one for name, one in model.state_dict().items() if name.startswith(own)}
    return name_of(fingerprint(weights), model.config.front_end)


def write_embeddings(path: Path, arrays: Mapping[str, Any], space: str) -> None:
    """Write `embeddings` (rows, dim) and what describes its rows. Parquet's names are singular."""
    with replacing(path, EMBEDDINGS) as partial, partial.open("wb") as file:
        if path.suffix.lower() == ".npz":
            return np.savez(file, **arrays, model=space)
        import pyarrow as pa
        from pyarrow.parquet import write_table

        embeddings, columns = arrays["embeddings"], {}
        for name in (name for name in arrays if name != "embeddings"):
            columns[name[:-1]] = [
                valid_unicode(one) if isinstance(one, str) else one for one in arrays[name]
            ]
        values = pa.array(np.asarray(embeddings).reshape(-1))
        columns["embedding"] = pa.FixedSizeListArray.from_arrays(values, embeddings.shape[1])
        table = pa.table(columns, metadata={"model": space})
        write_table(table, file, row_group_size=ROWS_AT_ONCE, use_dictionary=False)


def read_embeddings(path: Path) -> EmbeddingFile:
    """Read (files, dim). Those of windows are refused, since they are not independent."""
    import pyarrow as pa
    from pyarrow.parquet import read_table

    try:
        if path.suffix.lower() == ".npz":
            with np.load(path) as arrays:
                rows, of_windows = arrays["embeddings"], "starts" in arrays
                space = str(arrays.get("model", ""))
        else:
            table = read_table(path)
            space = (table.schema.metadata or {}).get(b"model", b"").decode()
            rows, of_windows = (
                np.stack(table["embedding"].to_numpy()),
                "start" in table.column_names,
            )
        rows = rows.astype(np.float32)
    except (
        EOFError,
        KeyError,
        OSError,
        TypeError,
        ValueError,
        pa.ArrowException,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise InputError(f"{path} is not a file from `embed`: {first_line(error)}") from error
    if of_windows:
        raise InputError(f"{path} has a row for each window: embed the files without --window")
    return EmbeddingFile(rows, space or None)
