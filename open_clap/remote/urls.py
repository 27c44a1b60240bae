"""What a URL or a `pipe:` command says: which file it reads, and in which folder."""

import re
from urllib.parse import quote

from open_clap.credentials import redacted

URL = r"(https?|s3|gs|hf)://"


def is_url(location: object) -> bool:
    return bool(re.match(URL, str(location)))


def file_name(location: str) -> str:
    """Return the name of the file that a URL or a command reads; empty if it shows none."""
    words = location.split() if location.startswith("pipe:") else [location]
    paths = [word.strip("'\"").partition("?")[0] for word in words]
    values = [v for word in words for v in re.findall(r"[?&][^=&]*=([^&'\"]*)", redacted(word))]
    for pattern in (r"[^/]+\.(?:tar(?:\.\w+)?|tgz)$", r"(?<!:/)/([^/]+\.\w+)$"):
        for some in (paths, [f"/{value}" for value in values]):
            if names := [name for one in some for name in re.findall(pattern, one)]:
                return names[-1]
    return ""


def is_folder(location: str) -> bool:
    return (location if location.startswith("pipe:") else location.partition("?")[0]).endswith("/")


def within(folder: str, name: str) -> str:
    """Spell the location of a file in a remote folder, whose query goes with it."""
    if folder.startswith("pipe:"):
        return folder + name
    path, mark, query = folder.partition("?")
    spelt = quote(name.removeprefix("./"), "/,+=@:") if folder.startswith("http") else name
    return f"{path.removesuffix('/')}/{spelt}{mark}{query}"


def folder_of(url: str) -> str:
    path, mark, query = url.partition("?")
    return f"{path.rpartition('/')[0]}/{mark}{query}"
