"""URLs and `pipe:` commands: which file they read, and how their secrets are hidden."""

import re
from collections.abc import Mapping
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

# The names of a user's own arguments that hold a secret, and tokens that are known by their form.
SECRET_NAME = re.compile(
    r"(^|[_.-])(token|secret|pass(word|wd|phrase)?|pwd|auth(orization)?|credentials?|cookies?|dsn"
    r"|(api|access|secret|private|account|license)[_-]?key)$|(?-i:[a-z](Token|Secret|Password))$",
    re.IGNORECASE,
)
TOKEN = re.compile(r"\b(hf_[A-Za-z]{30,}|gh[pousr]_\w{30,}|sk-[\w-]{30,}|xox[a-z]-[\w-]{20,})")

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
        # A webhook's or a bot's secret is its path.
        r"://(?:hooks?\.[^/\s]+/|[^\s?]*/(?:webhook\w*/|bot(?=\d+:)))(?P<value>[^\s'\"?]+)",
        rf"(?:^|[\s:])\w*(?:token|secret|password|_key)\w*={WORD}",
    )
]
# The shell looks this up, so the command can be kept as it is.
VARIABLE = re.compile(r"\"?([\w-]+[ :])?\$(\w+|\{\w+\}|\(.*)\"?")


def redacted(text: str) -> str:
    """Replace the secrets in a URL, a `pipe:` command, or a message that quotes one."""
    return _outside_queries(ANY_URL.sub(lambda url: _in_query(url[0]), text))


def without_secrets(value: Any, is_secret: bool = False) -> Any:
    """Replace the secrets at any depth of plain data, before it is written or sent.

    They are found in URLs and commands, by their own form, and by the names that they stand under.
    """
    if isinstance(value, Mapping):
        return {
            name: without_secrets(one, is_secret or bool(SECRET_NAME.search(str(name))))
            for name, one in value.items()
        }
    if isinstance(value, list | tuple):
        hidden = [without_secrets(one, is_secret) for one in value]
        return hidden if isinstance(value, list) else tuple(hidden)
    if not (isinstance(value, str) and value):
        return value
    if is_secret:
        return HIDDEN
    if re.search("://|pipe:|^(Bearer|Basic) \\S{8,}$", value):
        # A source's options follow its location.
        value = "::".join(map(redacted, re.split(r"::(?=[A-Za-z_-]+=)", value)))
    return TOKEN.sub(HIDDEN, value)


def require_secrets(given: Any) -> None:
    """Refuse a location or arguments that were copied from a run's files, which lack secrets."""
    if isinstance(given, Mapping | list | tuple):
        for one in given.values() if isinstance(given, Mapping) else given:
            require_secrets(one)
    elif (
        isinstance(given, str)
        and HIDDEN in given
        and given in (HIDDEN, redacted(given.replace(HIDDEN, "secret")))
    ):
        raise InputError(
            f"{given} is from a run's files, which keep no secrets: give it again in full"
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
