"""What a run folder says of its run so far."""

from dataclasses import dataclass
from typing import Any, Self

from open_clap.errors import InputError
from training.checkpoint.folder import RunFolder
from training.checkpoint.identity import Identity
from training.checkpoint.jsonl import read_records
from training.reporting.examples import read_showcases
from training.settings.config_file import read_config_file

Points = list[tuple[float, float]]


@dataclass(frozen=True, kw_only=True)
class History:
    name: str
    command: str
    settings: dict[str, Any]
    train: list[dict[str, Any]]
    results: list[dict[str, Any]]
    showcases: dict[str, Any]

    @classmethod
    def read(cls, folder: RunFolder, name: str) -> Self:
        if not folder.identity.is_file():
            raise InputError(f"{folder.path} is not a run folder: it has no {folder.identity.name}")
        return cls(
            name=name,
            command=Identity.read(folder.identity).command,
            settings=read_config_file(str(folder.config)),
            train=read_records(folder.train_log),
            results=read_records(folder.results),
            showcases=read_showcases(folder.examples),
        )

    def keys(self) -> list[str]:
        return list({key: None for record in [*self.train, *self.results] for key in record})

    def sets(self) -> list[str]:
        ending = "/num_samples"
        return [key.removesuffix(ending) for key in self.keys() if key.endswith(ending)]

    def points(self, key: str) -> Points:
        """Steps and values, where those are finite."""
        records = [*self.train, *self.results]
        return [(one["step"], one[key]) for one in records if one.get(key) is not None]

    def values(self, key: str) -> list[float]:
        return [value for _, value in self.points(key)]
