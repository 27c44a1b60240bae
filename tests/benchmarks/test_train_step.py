import json

import pytest

from benchmarks.train_step import speedup, table
from tests.support.ranks import spawn


@pytest.mark.big
def test_the_benchmark_runs_the_trainers_step():
    arguments = "--no-peers --batch-size 2 --steps 1 --rounds 1"
    result = spawn([*arguments.split(), "--ours=--kernels"], module="benchmarks.train_step")
    (row,) = json.loads(result.stdout)["rows"]
    assert f"| open_clap --kernels | {row['pairs_per_second']:.2f}" in result.stderr


def test_a_peer_is_compared_with_our_rate_in_its_own_race():
    figures = {"slowest": 1, "fastest": 3, "peak_gb": 4, "startup_seconds": 5, "flags": ""}
    peer = {**figures, "name": "laion", "pairs_per_second": 2, "ours_beside_it": 9}
    assert speedup(peer) == pytest.approx(4.5)
    assert table([peer]).endswith("| laion | 2.00 (1.00 to 3.00) | 9.00 | 4.50 | 4.0 | 5 |")
