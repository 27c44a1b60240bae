"""`training.main`, or the module in COMMAND, in which one function takes for ever.

ENDLESS names it as `module:name`. It works for the first AFTER calls, then makes the file BEGUN.
"""

import os
import runpy
import time
from functools import partial
from importlib import import_module
from itertools import count
from pathlib import Path

import tests.support.models  # noqa: F401
from open_clap.io import store
from training.distributed import stopping

calls = count()


def endless(real, *given, **options):
    if next(calls) < int(os.environ.get("AFTER", 0)):
        return real(*given, **options)
    Path(os.environ["BEGUN"]).touch()
    while True:
        time.sleep(0.01)


if __name__ == "__main__":
    stopping.STALLED_SECONDS = 0.2
    # What is stored by then is not to depend on the machine's speed.
    store.MOST_SECONDS = 0
    module, _, name = os.environ["ENDLESS"].partition(":")
    owner = import_module(module)
    setattr(owner, name, partial(endless, getattr(owner, name)))
    runpy.run_module(os.environ.get("COMMAND", "training.main"), run_name="__main__")
