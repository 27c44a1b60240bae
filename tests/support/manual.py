"""The examples of docs/python.md, as a user would save them."""

import re

from tests.support.runs import ROOT

TEXT = (ROOT / "docs" / "python.md").read_text(encoding="utf-8")
TRAINING, *PLUGINS = re.findall(r"^```python\n(.*?)^```", TEXT, re.M | re.S)


def write_plugins(folder, more=""):
    (path := folder / "mine.py").write_text("\n\n".join([*PLUGINS, more]))
    return path
