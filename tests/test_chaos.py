"""A short run of many processes on one store, with kills. soak/test_chaos.py has the long one."""

from support.chaos import Chaos


def test_nothing_acknowledged_is_lost_and_no_file_has_two_holders(acm, connect, state, standin):
    standin("codex")
    chaos = Chaos(acm, connect, state, seed=1)
    chaos.play(players=32, moves=6)
    chaos.check()
