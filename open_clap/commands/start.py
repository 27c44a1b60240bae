"""Make a command start and end sooner."""

import atexit
import gc

# The default of 700 has the collector go through torch's objects again and again as they load.
OBJECTS_BETWEEN_COLLECTIONS = 20_000


def collect_less() -> None:
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    # Or it goes through them all once more, on the way out.
    atexit.register(gc.freeze)
