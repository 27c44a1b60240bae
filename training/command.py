"""How every command ends: a line of JSON, or one message and an exit code."""

import sys
import time
from collections.abc import Callable, Mapping

from open_clap.commands.start import collect_less
from open_clap.errors import InputError
from open_clap.messages import strict_json
from training.distributed.launcher import Placement, find_placement
from training.distributed.stopping import DivergedError, SavedAndInterrupted

GRACE_SECONDS = 15


def run_command(main: Callable[[], Mapping[str, object]]) -> None:
    collect_less()
    place = Placement()
    try:
        place = find_placement()
        result = main()
    except (InputError, DivergedError) as error:
        # Ranks nearly always fail alike, so the first on each node speaks, and the launcher then
        # ends the others. One that outlives this wait has an error of its own to report.
        if place.local_rank:
            time.sleep(GRACE_SECONDS)
        print(f"error: {error}", file=sys.stderr, flush=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except SavedAndInterrupted as interrupt:
        result = interrupt.result
    except KeyboardInterrupt:
        sys.exit(130)
    if place.rank == 0:
        print(strict_json(result))
