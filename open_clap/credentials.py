"""Keep the tokens and passwords in URLs and commands out of files, pages and trackers."""

import re
from typing import Any

from open_clap.errors import InputError

HIDDEN = "REDACTED"
CREDENTIAL = r"token|sig|secret|passw|credential|auth|expires|policy|(api|access)[_-]?key"
# A secret can have any name, so in a query all values are hidden but those of these.
HARMLESS_PARAMETERS = "shard|file|filename|name|path|split|version|revision|download|dl|raw|alt"
HARMLESS_HEADERS = "accept|accept-encoding|content-type|user-agent|range"
NAMES_SHARDS = r"\{[^{}]*(\.\.|,)[^{}]*\}|\.(tar|tgz)\b"

PARAMETER = re.compile(r"(?<=[?&])(?:(?P<name>[^=&\s'\"]*)=)?(?P<value>[^&\s'\"]+)")
URL = re.compile(r"\w+://[^\s'\"]+")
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
    return _outside_queries(URL.sub(lambda url: _in_query(url[0]), text))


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
