"""Captions from labels and events: spell a label, tell an order, and turn one round."""

import re
from collections.abc import Sequence
from unicodedata import normalize

from open_clap.events import Event

THEN = ", then "
NO_EVENT = "background noise"
# Not "before" and "after", which also place a sound within one clause: "applause after a speech".
NEXT = r"(?i)((?:,\s*(?:and\s+)?|\s+and\s+|\s+)(?:then|followed by)\s+)"


def tell_order(events: Sequence[Event]) -> str:
    """Name events in their order, as in "rain and dog, then siren"."""
    groups: list[list[Event]] = []
    for event in sorted(events):
        # It is heard with those that are not yet half over.
        if groups and all(2 * event.onset < one.onset + one.offset for one in groups[-1]):
            groups[-1].append(event)
        else:
            groups.append([event])
    parts = [" and ".join(dict.fromkeys(one.label for one in group)) for group in groups]
    distinct = (part for at, part in enumerate(parts) if at == 0 or part != parts[at - 1])
    return THEN.join(distinct) or NO_EVENT


def swap_order(caption: str) -> str:
    """Reverse the events of a caption such as "A, then B". Return "" if that changes nothing."""
    body = caption.rstrip(".!? ")
    pieces = re.split(NEXT, as_phrase(body))
    events = pieces[::2]
    if not all(events) or events == events[::-1]:
        return ""
    pieces[::2] = events[::-1]
    swapped = "".join(pieces) + caption[len(body) :]
    # Or the case would give the swapped caption away.
    return swapped[0].upper() + swapped[1:] if as_phrase(body) != body else swapped


def as_phrase(caption: str) -> str:
    """Take a sentence's capital and full stop away, so that it can stand within another."""
    is_word = not caption[1:2].isupper()
    return ((caption[:1].lower() if is_word else caption[:1]) + caption[1:]).rstrip(".") or caption


def spoken(label: str) -> str:
    return " ".join(normalize("NFC", label).replace("_", " ").split())
