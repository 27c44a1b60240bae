"""`open-clap export`."""

from pathlib import Path
from typing import Any

from open_clap.export.formats import export_model
from open_clap.weights.loading import load


def run(pretrained: str, format: str, output: str) -> dict[str, Any]:
    export_model(load(pretrained), output, format, source=pretrained)
    files = sorted(path.name for path in Path(output).expanduser().iterdir())
    return {"output": output, "format": format, "files": files}
