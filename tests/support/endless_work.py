"""`training.main`, in which the function that ENDLESS names, as `module:name`, takes for ever.

It tells the test so by making the file BEGUN.
"""

import os
import runpy
import time
from importlib import import_module
from pathlib import Path

import tests.support.models  # noqa: F401
from training.distributed import stopping


def endless(*_, **__):
    Path(os.environ["BEGUN"]).touch()
    while True:
        time.sleep(0.01)


if __name__ == "__main__":
    stopping.STALLED_SECONDS = 0.2
    module, _, name = os.environ["ENDLESS"].partition(":")
    setattr(import_module(module), name, endless)
    runpy.run_module("training.main", run_name="__main__")
