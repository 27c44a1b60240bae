import json

from tests.support.runs import launch


def test_the_benchmark_runs_the_trainers_step():
    arguments = "--no-peers --no-compile --batch-size 2 --steps 1 --rounds 1"
    result = launch(arguments.split(), module="benchmarks.train_step")
    (row,) = json.loads(result.stdout)["rows"]
    assert (row["name"], row["compiled"]) == ("open_clap", False)
    assert f"| open_clap | no | {row['pairs_per_second']:.1f}" in result.stderr
