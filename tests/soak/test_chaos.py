"""Long runs of many processes on one store, with kills."""

import pytest

from support.chaos import Chaos


@pytest.mark.parametrize("seed", [2, 3, 4])
def test_nothing_acknowledged_is_lost_and_no_file_has_two_holders(
    acm, connect, state, standin, seed
):
    standin("codex")
    chaos = Chaos(acm, connect, state, seed)
    chaos.play(players=32, moves=100)
    chaos.check()
    assert chaos.refused
