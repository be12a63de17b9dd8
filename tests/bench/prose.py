"""Make up ordinary text, the same on every run."""

import itertools
import random

SEED = 7
COMMON_WORDS = "the to and a of in is it test file error function value change request build"
MADE_UP_WORDS = 20_000
CONSONANTS = "bcdfghklmnprstv"
VOWELS = "aeiou"
SYLLABLES = [consonant + vowel for consonant, vowel in itertools.product(CONSONANTS, VOWELS)]
FEWEST_SYLLABLES = 2
MOST_SYLLABLES = 4


class Writer:
    """Writes seeded text whose words follow Zipf's law, as in real chats."""

    def __init__(self):
        self.dice = random.Random(SEED)
        made_up = [self.make_up_word() for _ in range(MADE_UP_WORDS)]
        self.words = COMMON_WORDS.split() + made_up  # the most frequent first
        weights = [1 / rank for rank in range(1, len(self.words) + 1)]
        self.cumulative_weights = list(itertools.accumulate(weights))

    def make_up_word(self):
        length = self.dice.randint(FEWEST_SYLLABLES, MOST_SYLLABLES)
        return "".join(self.dice.choices(SYLLABLES, k=length))

    def text(self, word_count):
        """Return so many words, on one line."""
        words = self.dice.choices(self.words, cum_weights=self.cumulative_weights, k=word_count)
        return " ".join(words)
