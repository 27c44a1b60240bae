"""The working files from which `--cache-frozen` reads what frozen towers gave for its clips.

Each file has one tower's pooled outputs for a block of clips. The loader's workers map them.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from open_clap.errors import AudioError, InputError
from open_clap.io.atomic import new_file, writing_to
from open_clap.weights.tensor_file import write_safetensors

CLIPS_IN_A_BLOCK = 4096


@dataclass
class StoredOutputs:
    """One tower's outputs: for each clip, a row for each of its views, or of its captions.

    A block has `outputs` (rows, dim) and `rows`, which lists each clip's in turn, from `starts`
    (clips + 1,) on. A row of -1 stands for a clip that could not be read.
    """

    folder: Path
    _blocks: dict[int, tuple[Any, ...]] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredOutputs, (self.folder,)

    def write(self, block: int, outputs: Tensor, rows: Tensor, starts: Tensor) -> None:
        with writing_to(self.folder), new_file(self._path(block)) as path:
            write_safetensors({"outputs": outputs, "rows": rows, "starts": starts}, path)

    def read(self, clip: int, number: int, name: str) -> Tensor:
        """Return (dim,) for a clip's view or caption of this number. `name` is for errors."""
        block, place = divmod(clip, CLIPS_IN_A_BLOCK)
        if block not in self._blocks:
            try:
                file = safe_open(self._path(block), "np")
            except (OSError, SafetensorError) as error:
                raise InputError(f"cannot read {self._path(block)}: {error}") from error
            lists = [file.get_tensor(key) for key in ("rows", "starts")]
            self._blocks[block] = file.get_slice("outputs"), *lists
        outputs, rows, starts = self._blocks[block]
        if (row := int(rows[starts[place] + number])) < 0:
            raise AudioError(f"{name}: could not be read when the frozen tower ran")
        return torch.from_numpy(outputs[row])

    def _path(self, block: int) -> Path:
        return self.folder / f"{block:06}.safetensors"
