"""Remote shards: the cost of planning, how well they are shuffled, and the loader's rate.

Prints a JSON object for each part that is named: plan, shuffle or rate.
"""

import argparse
import json
import multiprocessing
import resource
import statistics
import sys
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from training.data.lanes import LaneOrder


def order_of(shards: int, size: int, batch: int) -> LaneOrder:
    sizes = [np.full(shards, size)]
    return LaneOrder(sizes=[shards * size], shard_sizes=sizes, global_batch_size=batch, seed=0)


def plan() -> dict[str, float]:
    """For 100 million clips in 100,000 shards: a step late in the epoch, and then all of them."""
    began, order = time.process_time(), order_of(100_000, 1000, 4096)
    steps = order.steps_per_epoch
    next(order.batches(range(steps - 1, steps)))
    first, seen = time.process_time() - began, np.zeros(order.clips, bool)
    for band in range(len(order.bands) - 1):
        for top in range(0, steps, 128):
            seen[order.clips_in(0, band, range(top, min(top + 128, steps)))] = True
    return {
        "seconds_to_a_step": round(first, 2),
        "seconds_for_all": round(time.process_time() - began, 1),
        "distinct_clips": int(seen.sum()),
        "places": steps * 4096,
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }


def shuffle() -> dict[str, list[float]]:
    """The classes in a batch, ours and under a full shuffle, where each shard has one class."""
    found = {}
    for shards, classes, batch in [
        (40, 10, 64),
        (200, 50, 256),
        (2000, 50, 256),
        (2000, 2000, 256),
    ]:
        order = order_of(shards, 512, batch)
        ours = [[one.clip for one in some] for some in order.batches(range(300))]
        full = np.random.RandomState(0).permutation(order.clips)[: 300 * batch].reshape(-1, batch)
        found[f"{shards} shards, {classes} classes, batch {batch}"] = [
            round(np.mean([len({*row}) for row in np.array(x) * classes // order.clips]).item(), 1)
            for x in (ours, full)
        ]
    return found


class SlowHandler(SimpleHTTPRequestHandler):
    def send_head(self) -> Any:
        time.sleep(0.05)
        return super().send_head()

    def copyfile(self, source: Any, outputfile: Any) -> None:
        self.connection.sendfile(source)

    def log_message(self, *_: Any) -> None:
        pass


def rate(clips: int = 2048, rounds: int = 1) -> dict[str, Any]:
    """Clips a second in one loader's first epoch, from a disk and with 50 ms for each request."""
    from benchmarks.clips import write_clips
    from benchmarks.loader import run

    rates: dict[str, list[float]] = {"disk": [], "remote": []}
    with TemporaryDirectory() as name:
        write_clips(Path(name, "clips"), clips)
        shards, index = Path(name, "shards"), f"--index-folder={name}/index"
        packing = f"{name}/clips", f"--output={shards}", "--shard-size=32", index
        run(sys.executable, "training.pack", *packing)
        ThreadingHTTPServer.request_queue_size = 128
        server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SlowHandler, directory=str(shards)))
        serving = multiprocessing.get_context("fork").Process(target=server.serve_forever)
        serving.start()
        try:
            places = {"disk": shards, "remote": f"http://127.0.0.1:{server.server_port}/"}
            for kind, place in [*places.items()] * rounds:
                with TemporaryDirectory() as cache:
                    flags = place, index, f"--download-cache={cache}", "--audio-cache-gb=0"
                    found = run(sys.executable, "benchmarks.loader_open_clap", *flags)
                rates[kind].append(float(found.split()[0]))
        finally:
            serving.kill()
    disk, remote = map(statistics.median, rates.values())
    return {**rates, "ratio": round(remote / disk, 2)}


def main() -> None:
    parts: dict[str, Any] = {"plan": plan, "shuffle": shuffle, "rate": rate}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    for name in parser.parse_args().parts:
        print(json.dumps({name: parts[name]()}))


if __name__ == "__main__":
    main()
