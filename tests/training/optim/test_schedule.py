import math

import pytest

from training.optim.optimizers import learning_rate
from training.settings.flags import parse_settings

ROOT = 2 * math.sqrt(3)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", [8, 4 + ROOT, 6, 4, 2, 4 - ROOT]),
        ("--schedule linear", [8, 20 / 3, 16 / 3, 4, 8 / 3, 4 / 3]),
        ("--schedule constant", [8] * 6),
        ("--schedule step --decay-steps 3 --decay-factor 0.5", [4, 4, 2, 2, 2, 1]),
        ("--schedule multi-step --decay-steps 5 8", [8, 0.8, 0.8, 0.8, 0.08, 0.08]),
        ("--schedule wsd", [8, 8, 8, 8, 8, 4]),
        ("--schedule wsd --decay-steps 4", [8, 8, 8, 6, 4, 2]),
    ],
)
def test_warm_up_and_then_the_schedule(flags, expected):
    config = parse_settings(f"--lr 8 --warmup 4 {flags}".split()).optim
    rates = [learning_rate(config, step, 10) for step in range(10)]
    assert rates == pytest.approx([2, 4, 6, 8, *expected])
