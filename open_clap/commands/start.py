"""Make a command start sooner."""

import gc

# The default of 700 has the collector go through torch's objects again and again as they load.
OBJECTS_BETWEEN_COLLECTIONS = 20_000


def collect_less() -> None:
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
