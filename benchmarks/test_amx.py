"""How well steps would use AMX, as far as a processor without it can tell. See `cases/amx.py`."""

import pytest

from .cases.amx import step_seconds, tile_shares
from .cases.networks import HEADLINE, RESIZED
from .harness.worker import call_in_new_process

NAMES = [name for name in HEADLINE | RESIZED if not name.startswith("mobile")]


@pytest.mark.parametrize("name", NAMES)
def test_tiles_are_used(bench, name):
    share, fullness = call_in_new_process(tile_shares, name)
    bench.figure("multiplications that miss AMX's tiles", name, 100 * (1 - share), "%", 5)
    bench.figure("the padding in AMX's tiles", name, 100 * (1 - fullness), "%", 15)


@pytest.mark.parametrize("name", NAMES)
def test_what_remains_beside_the_tiles(bench, name):
    """Over the float32 step of the last release with `--release`, and else over today's."""
    rounds = [
        (
            call_in_new_process(step_seconds, name, True),
            call_in_new_process(step_seconds, name, False, **dict(bench.release)),
        )
        for _ in range(1 if bench.quick else 2)
    ]
    remainder, whole = map(min, zip(*rounds, strict=True))
    group = "a step without AMX's instructions, over the float32 step"
    bench.figure(group, name, remainder / whole, "x", 1 / 3 if name.startswith("resnet") else 1 / 5)
