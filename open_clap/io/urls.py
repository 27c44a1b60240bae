"""URLs and `pipe:` commands: which file they read, and how their secrets are hidden."""

import re
from typing import Any
from urllib.parse import quote

from open_clap.errors import InputError

# ---- Keep the tokens and passwords in URLs and commands out of files, pages and trackers.

HIDDEN = "REDACTED"
CREDENTIAL = r"token|sig|secret|passw|credential|auth|expires|policy|(api|access)[_-]?key"
# A secret can have any name, so in a query all values are hidden but those of these.
HARMLESS_PARAMETERS = "shard|file|filename|name|path|split|version|revision|download|dl|raw|alt"
HARMLESS_HEADERS = "accept|accept-encoding|content-type|user-agent|range"
NAMES_SHARDS = r"\{[^{}]*(\.\.|,)[^{}]*\}|\.(tar|tgz)\b"

PARAMETER = re.compile(r"(?<=[?&])(?:(?P<name>[^=&\s'\"]*)=)?(?P<value>[^&\s'\"]+)")
ANY_URL = re.compile(r"\w+://[^\s'\"]+")
WORD = r"""(?P<value>'[^']*'|"[^"]*"|[^\s'"]+)"""
IN_TEXT = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"://(?P<value>[^/?\s'\"]+)@",
        rf"(?:-H|--header)[ =]*(['\"])(?!(?:{HARMLESS_HEADERS}):)[\w-]+: *(?P<value>.*?)\1",
        rf"(?:-H|--header)[ =]*(?!(?:{HARMLESS_HEADERS}):)[\w-]+:(?P<value>(?:\\ |\S)+)",
        r"\b(?:bearer|authorization: *basic) +(?P<value>[^\s'\"]+)",
        rf"\s--[\w-]*(?:token|secret|password|bearer|key|user|cookie)[ =]+{WORD}",
        rf"(?:curl\b[^|;]*?\s(?-i:-[a-zA-Z]*u)|sshpass +-p) +{WORD}",
        rf"curl\b[^|;]*?\s(?-i:-b) +{WORD}",
        rf"(?:^|[\s:])\w*(?:token|secret|password|_key)\w*={WORD}",
    )
]
# The shell looks this up, so the command can be kept as it is.
VARIABLE = re.compile(r"\"?([\w-]+[ :])?\$(\w+|\{\w+\}|\(.*)\"?")


def redacted(text: str) -> str:
    """Replace the secrets in a URL, a `pipe:` command, or a message that quotes one."""
    return _outside_queries(ANY_URL.sub(lambda url: _in_query(url[0]), text))


def redacted_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Replace the secrets in each setting that holds URLs or commands."""

    def public(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(public, value))
        if not isinstance(value, str) or not re.search("://|pipe:", value):
            return value
        # A source's options follow its location.
        return "::".join(map(redacted, re.split(r"::(?=[A-Za-z_-]+=)", value)))

    return {name: public(value) for name, value in settings.items()}


def require_secrets(location: str) -> None:
    """Refuse a location that was copied from a run's files, which lack its secrets."""
    if HIDDEN in location and redacted(location.replace(HIDDEN, "secret")) == location:
        raise InputError(
            f"{location} is from a run's files, which keep no secrets: give it again in full"
        )


def _outside_queries(text: str) -> str:
    for pattern in IN_TEXT:
        text = pattern.sub(_hidden, text)
    return text


def _in_query(url: str) -> str:
    def parameter(found: re.Match[str]) -> str:
        name = found["name"] or ""
        is_plain = re.fullmatch(HARMLESS_PARAMETERS, name, re.IGNORECASE)
        names_shards = re.search(NAMES_SHARDS, found["value"])
        is_credential = re.search(CREDENTIAL, name, re.IGNORECASE)
        return found[0] if (is_plain or names_shards) and not is_credential else _hidden(found)

    path, mark, query = url.partition("?")
    return path + PARAMETER.sub(parameter, mark + query)


def _hidden(found: re.Match[str]) -> str:
    if VARIABLE.fullmatch(found["value"]):
        return found[0]
    start, end = (place - found.start() for place in found.span("value"))
    return found[0][:start] + HIDDEN + found[0][end:]


# ---- What a URL or a `pipe:` command says: which file it reads, and in which folder.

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
