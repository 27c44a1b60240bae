"""Make other people's text fit for a one-line message."""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def printable(text: str) -> str:
    """Spell a name or a label for the terminal, with no control characters to act on."""
    return text if text.isprintable() else repr(text)
