"""Read a YAML config, given by its path or by the name of a shipped one."""

from pathlib import Path
from typing import Any

import yaml

from open_clap.errors import InputError
from training.settings.schema import TYPES, convert, suggestion
from training.shipped import shipped_folder

CONFIG_FILE = "config.yaml"
PROVENANCE = "provenance"


def shipped_configs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(shipped_folder("configs").glob("*.yaml"))}


def read_config_file(name: str) -> dict[str, Any]:
    """Return the settings that the file gives, typed, by field name."""
    path = _find(name)
    try:
        # Nodes keep each value as it was typed, so `name: 007` and `lr: 1e-4` mean what they
        # would as flags, and a repeated key is seen.
        root = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except (OSError, yaml.YAMLError) as error:
        raise InputError(
            f"cannot read the config {path}: {' '.join(str(error).split())}"
        ) from error
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} must hold lines of `flag-name: value`")

    values = {}
    for key, node in root.value:
        where = f"{path}, line {key.start_mark.line + 1}:"
        setting = str(key.value).replace("-", "_")
        if setting == PROVENANCE:
            continue
        if setting not in TYPES:
            raise InputError(f"{where} unknown key {key.value!r}{suggestion(setting)}")
        if setting in values:
            raise InputError(f"{where} {key.value} is given twice")
        values[setting] = convert(setting, _text(node, where), f"{where} {key.value}")
    return values


def _find(name: str) -> Path:
    path, shipped = Path(name).expanduser(), shipped_configs()
    if path.is_file():
        return path
    if name.removesuffix(".yaml") in shipped:
        return shipped[name.removesuffix(".yaml")]
    raise InputError(f"--config {name} is neither a file nor one of {', '.join(shipped)}")


def _text(node: yaml.Node, where: str) -> str | list[str] | None:
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag == "tag:yaml.org,2002:null" else node.value
    if all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return [item.value for item in node.value]
    raise InputError(f"{where} expected a value or a list of values; settings are not nested")
