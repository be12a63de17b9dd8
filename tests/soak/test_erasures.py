"""Many more rounds of random forgets, excludes and corrections."""

import pytest

from support.erasing import play


@pytest.mark.parametrize("seed", range(100, 140))
def test_erased_words_stay_only_in_named_files(acm, connect, state, tmp_path, seed):
    play(acm, connect, state, tmp_path, seed)
