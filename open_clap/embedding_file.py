"""The files that `embed` writes: NumPy's .npz, or Parquet."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from open_clap.atomic import new_file
from open_clap.errors import InputError
from open_clap.messages import first_line, valid_unicode

SUFFIXES = (".npz", ".parquet")
ROWS_AT_ONCE = 8192


def write_embeddings(path: Path, arrays: Mapping[str, Any]) -> None:
    """Write `embeddings` (rows, dim) and what describes its rows. Parquet's names are singular."""
    with new_file(path) as partial, partial.open("wb") as file:
        if path.suffix.lower() == ".npz":
            return np.savez(file, **arrays)
        import pyarrow as pa
        from pyarrow.parquet import write_table

        embeddings, columns = arrays["embeddings"], {}
        for name in (name for name in arrays if name != "embeddings"):
            columns[name[:-1]] = [
                valid_unicode(one) if isinstance(one, str) else one for one in arrays[name]
            ]
        values = pa.array(np.asarray(embeddings).reshape(-1))
        columns["embedding"] = pa.FixedSizeListArray.from_arrays(values, embeddings.shape[1])
        write_table(pa.table(columns), file, row_group_size=ROWS_AT_ONCE, use_dictionary=False)


def read_embeddings(path: Path) -> np.ndarray:
    """Read (files, dim). Those of windows are refused, since they are not independent."""
    import pyarrow as pa
    from pyarrow.parquet import read_table

    try:
        if path.suffix.lower() == ".npz":
            with np.load(path) as arrays:
                rows, of_windows = arrays["embeddings"], "starts" in arrays
        else:
            table = read_table(path)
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
    return rows
