"""Make the site of pages that are written to be read in the repository.

The README becomes its front page, and each linked file outside docs/ a page under source/.
"""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
LINK = r'(\]\(|src=")([^)"#:]+)(?=[)"#])'


def on_files(files, config):
    pages = {file.src_uri: Path(file.abs_src_path) for file in files.documentation_pages()}
    waiting = [("index.md", ROOT / "README.md"), *pages.items()]
    for uri, path in waiting:
        text = path.read_text(encoding="utf-8")

        def moved(link, uri=uri, path=path):
            target = (path.parent / link[2]).resolve()
            new = _place_of(target)
            if target.is_file() and new.startswith("source/") and new not in dict(waiting):
                waiting.append((new, target))
            return link[1] + os.path.relpath(new, Path(uri).parent)

        if path.suffix == ".md":
            text = re.sub(LINK, moved, text)
        else:
            text = f"# {path.relative_to(ROOT)}\n\n````{path.suffix[1:]}\n{text}````\n"
        if uri in pages:
            files.remove(files.get_file_from_path(uri))
        files.append(File.generated(config, uri, content=text))


def _place_of(path):
    if path.is_relative_to(ROOT / "docs"):
        return str(path.relative_to(ROOT / "docs"))
    return "index.md" if path == ROOT / "README.md" else f"source/{path.relative_to(ROOT)}.md"
