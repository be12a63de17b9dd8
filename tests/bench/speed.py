"""Speed, as ratios within this run.

F is the time of `python -c "import json, sqlite3, argparse"` in an empty virtual environment, where
no installed package slows it. P is the time to json.loads every line of the same transcripts. Short
times are medians of tries that are each set against an F taken just afterwards; for a new process,
on the same core. Memory is the process's peak resident size.
"""

from . import corpus, speed_of_calls, speed_of_starts
from .place import workplace
from .table import Table

NOTES = 1000  # `--scale` multiplies this


def main(options):
    """Build the corpus and print the table.

    The order matters: a row finds the settings, notes and indexes that those before it have left.
    """
    with workplace() as acm:
        root = acm.cwd.parent
        projects, chats, large_chat = corpus.build(root, options.scale)
        table = Table(root / "venv")
        in_usual_project = acm.using(cwd=projects[0])
        beside_large_chat = acm.using(cwd=projects[-1])

        speed_of_starts.report_registered_server(table, in_usual_project)
        speed_of_starts.report_plain_server(table, in_usual_project)
        speed_of_starts.report_compiling(table, in_usual_project)

        speed_of_calls.report_first_chats(table, in_usual_project)
        speed_of_calls.report_floor_of_chats(table, in_usual_project)
        speed_of_calls.report_notes(table, in_usual_project, NOTES * options.scale)

        speed_of_starts.report_user_hooks(table, in_usual_project)
        speed_of_starts.report_project_hook(table, in_usual_project)

        speed_of_calls.report_resume(table, beside_large_chat, large_chat)
        speed_of_calls.report_index(table, acm, chats)
        speed_of_calls.report_searches(table, in_usual_project)
        speed_of_calls.report_searches(table, beside_large_chat, ", beside the large chat")
        speed_of_calls.report_one_more_line(table, beside_large_chat, large_chat)
        speed_of_calls.report_with_codex_index(table, in_usual_project, chats)
        speed_of_calls.report_beside_long_turn(table, in_usual_project)
