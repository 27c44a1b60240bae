"""`open-clap export`."""

from pathlib import Path
from typing import Any

from open_clap.atomic import require_new
from open_clap.errors import InputError
from open_clap.export.formats import export_model
from open_clap.weights import interpolation
from open_clap.weights.loading import load


def run(
    pretrained: str,
    format: str,
    output: str,
    ema: bool = False,
    interpolate: float | None = None,
    start: str | None = None,
    trust_code: bool = False,
) -> dict[str, Any]:
    if (interpolate is None) != (start is None):
        raise InputError("--interpolate and --start go together")
    require_new(folder := Path(output).expanduser())
    model = load(pretrained, ema=ema, trust_code=trust_code)
    if start and interpolate is not None:
        interpolation.interpolate(model, load(start, trust_code=trust_code), interpolate)
    export_model(model, output, format, source=pretrained)
    files = sorted(path.name for path in folder.iterdir())
    return {"output": output, "format": format, "files": files}
