"""A thousand random merges, each stopped at random points."""

import pytest

from support.merging import Trial


@pytest.mark.parametrize("batch", range(20))
def test_no_byte_of_either_side_is_lost(acm, standin, tmp_path, batch):
    standin("codex")
    found = set()
    for seed in range(1000 + 50 * batch, 1050 + 50 * batch):
        print(f"seed {seed}")
        found.update(Trial(acm, tmp_path / str(seed), seed).play())
    assert found == {"unchanged", "merged"}
