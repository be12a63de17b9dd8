"""Make long chats from the cases in data/handoff_*.json: planted turns, with filler between them.

A case has its number of `turns`, the `planted` ones by their numbers, and perhaps `filler` of its
own. The rest of its filler is drawn from the set's. A turn's `then` is the turn that answers it.
"""

import random

from .place import read_data_set

SECRET = "ghp_" + "Zq8LmT3vXc91" * 3  # takes the place of {SECRET} in a user's message
PLAIN_LAST_TURNS = 11  # these, like the first turn, get no action and no log

SHARE_WITH_ACTION = 0.7
EDITED_FILES = 25

SHARE_WITH_LOG = 0.1
SHORT_MESSAGE_CHARS = 40  # only a longer message gets a log
LOG_LINES = 40
LOG_WORKERS = 99
LOG_DELAY_LIMIT_MS = 9999


def cases_in(name):
    """Return a set's cases, each as (case, its turns)."""
    data = read_data_set(name)
    return [(case, list(turns_of(case, data["filler"]))) for case in data["cases"]]


def turns_of(case, shared_filler):
    """Yield a case's turns, some with a tool action or a pasted log.

    Planted and filler turns get those at the same rates, so that neither stands out.
    """
    dice = random.Random(case["id"])
    planted = {int(number): turn for number, turn in case["planted"].items()}
    filler = draw_filler(case, shared_filler, dice)
    answer = None
    for number in range(1, case["turns"] + 1):
        if number in planted:
            turn = dict(planted[number])
        elif answer:
            turn = dict(answer)
        else:
            turn = dict(filler.pop())
        answer = turn.pop("then", None)
        turn["user"] = turn["user"].replace("{SECRET}", SECRET)
        if 1 < number <= case["turns"] - PLAIN_LAST_TURNS:
            add_noise(turn, number, dice)
        yield {key: value for key, value in turn.items() if value is not None}


def draw_filler(case, shared_filler, dice):
    """Return a case's own filler turns and as many shared ones as it lacks, shuffled."""
    own = case.get("filler", [])
    lacking = case["turns"] - len(case["planted"]) - len(own)
    filler = own + dice.sample(shared_filler, min(len(shared_filler), lacking))
    dice.shuffle(filler)
    return filler


def add_noise(turn, number, dice):
    """Give a turn, by chance, a tool action and a pasted log."""
    if "actions" not in turn and dice.random() < SHARE_WITH_ACTION:
        look = {"run": "git diff --stat", "output": "1 file changed"}
        edit = {"edit": f"src/part{number % EDITED_FILES}.txt"}
        turn["actions"] = [dice.choice([look, edit])]
    if len(turn["user"]) > SHORT_MESSAGE_CHARS and dice.random() < SHARE_WITH_LOG:
        turn["user"] += make_log(dice)


def make_log(dice):
    """Return lines of a log, each with a line break before it."""
    lines = []
    for minute in range(LOG_LINES):
        worker = dice.randrange(LOG_WORKERS)
        delay = dice.randrange(LOG_DELAY_LIMIT_MS)
        lines.append(f"\n12:{minute:02}:07 WARN worker-{worker} slow reply after {delay} ms")
    return "".join(lines)
