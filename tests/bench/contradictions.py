"""check: how often note_add shows the note that a new one contradicts, and a merely related one.

All the old notes of a set lie in one project. Each new note is added, and retracted again.
"""

import json
from collections import Counter

from .place import DATA, server, workplace


def main(_):
    for name in ("note_pairs_dev", "note_pairs_dev2", "note_pairs_heldout"):
        pairs = json.loads((DATA / f"{name}.json").read_text(encoding="utf-8"))["pairs"]
        shown, total, others = Counter(), Counter(pair["contradicts"] for pair in pairs), 0
        with workplace() as acm, server(acm) as client:
            olds = [client.call("note_add", text=pair["old"], tier="long")["id"] for pair in pairs]
            for old, pair in zip(olds, pairs):
                added = client.call("note_add", text=pair["new"], tier="long")
                check = {note["id"] for note in added.get("check", ())}
                shown[pair["contradicts"]] += old in check
                others += bool(check - {old})
                client.call("note_mark", id=added["id"], as_="retracted")
        print(
            f"{name:19} contradicted {shown[True]}/{total[True]},"
            f" merely related {shown[False]}/{total[False]},"
            f" some other note {others}/{len(pairs)}"
        )
