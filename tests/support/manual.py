"""The examples of docs/python.md, as a user would save them."""

import json
import re

from tests.support.runs import ROOT

TEXT = (ROOT / "docs" / "python.md").read_text(encoding="utf-8")
TRAINING, *PLUGINS = re.findall(r"^```python\n(.*?)^```", TEXT, re.M | re.S)


def write_plugins(folder, more=""):
    (path := folder / "mine.py").write_text("\n\n".join([*PLUGINS, more]))
    return path


def write_terms(folder, width):
    """A config with all the manual's terms, for `table` and an audio tower of this width."""
    mine = write_plugins(folder)
    losses = [
        *("supcon", f"{mine}:smoothed"),
        {"class": f"{mine}:Prototypes", "classes": 3, "dim": 16},
        {"class": f"{mine}:TokenTagger", "classes": 3, "width": width},
    ]
    (path := folder / "terms.yaml").write_text(json.dumps({"losses": losses}))
    return path
