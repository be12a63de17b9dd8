"""check: how often note_add shows the note that a new one contradicts, and a merely related one.

All the old notes of a set lie in one project. Each new note is added, and retracted again.
"""

from typing import NamedTuple

from .place import read_data_set, server, workplace

SETS = ("note_pairs_dev", "note_pairs_dev2", "note_pairs_heldout")


class Outcome(NamedTuple):
    """Says what note_add showed for the new note of one pair."""

    contradicts: bool  # by the pair's label; otherwise its notes are merely related
    showed_old_note: bool
    showed_other_note: bool


def notes_shown_for(client, text):
    """Add a note and retract it. Return the ids of the notes that acm said to check."""
    added = client.call("note_add", text=text, tier="long")
    client.call("note_mark", id=added["id"], as_="retracted")
    return {note["id"] for note in added.get("check", ())}


def try_pairs(pairs):
    """Return an Outcome for each pair of notes."""
    outcomes = []
    with workplace() as acm, server(acm) as client:
        old_ids = [client.call("note_add", text=pair["old"], tier="long")["id"] for pair in pairs]
        for old_id, pair in zip(old_ids, pairs):
            shown = notes_shown_for(client, pair["new"])
            outcome = Outcome(
                contradicts=pair["contradicts"],
                showed_old_note=old_id in shown,
                showed_other_note=bool(shown - {old_id}),
            )
            outcomes.append(outcome)
    return outcomes


def tally(answers):
    """Return how many of some answers are true, as in "29/30"."""
    return f"{sum(answers)}/{len(answers)}"


def main(_options):
    for name in SETS:
        outcomes = try_pairs(read_data_set(name)["pairs"])
        contradicted = [outcome.showed_old_note for outcome in outcomes if outcome.contradicts]
        related = [outcome.showed_old_note for outcome in outcomes if not outcome.contradicts]
        others = [outcome.showed_other_note for outcome in outcomes]
        print(
            f"{name:19} contradicted {tally(contradicted)},"
            f" merely related {tally(related)},"
            f" some other note {tally(others)}"
        )
