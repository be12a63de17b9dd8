"""What a handoff brings from the other chats of its thread."""

import time

import pytest

from support import standin as do
from support.chats import ClaudeChat, CodexChat
from support.handoffs import GOAL, LAST, RULE, all_said, chores, reported_chores, resumed, said

OLD_RULE = "Always keep the fares in euros."
NEW_RULE = "Change of mind: kroner from now on."
HOUR = 3600


@pytest.fixture
def in_thread(project, connect):
    """Writes a chat that began some hours ago, and joins it to a thread."""

    def in_thread(turns, hours_ago, thread="Fares"):
        chat = CodexChat(project, turns, at=time.time() - hours_ago * HOUR)
        connect("codex", chat.id).call("context", thread=thread)
        return chat

    return in_thread


def users_words(handoff):
    return [
        (message.get("chat"), message["text"])
        for message in handoff["messages"]
        if message["role"] == "user"
    ]


def test_the_users_words_come_from_the_whole_thread_in_order_and_with_their_chat(
    connect, in_thread
):
    later = in_thread([{"user": NEW_RULE}], hours_ago=1)
    earlier = in_thread([{"user": RULE}], hours_ago=3)
    chat = in_thread([{"user": OLD_RULE}], hours_ago=2)
    assert users_words(resumed(connect("claude"), chat)) == [
        (earlier.id, RULE),
        (None, OLD_RULE),
        (later.id, NEW_RULE),
    ]


def test_only_the_users_words_come_from_the_other_chats(connect, in_thread):
    chat = in_thread([{"user": OLD_RULE, "assistant": "Noted."}], hours_ago=2)
    in_thread(
        [{"user": NEW_RULE, "assistant": "Converted.", "actions": [{"edit": "rates.py"}]}],
        hours_ago=1,
    )
    handoff = resumed(connect("claude"), chat)
    assert said(handoff) == [OLD_RULE, NEW_RULE]
    assert said(handoff, "assistant") == ["Noted."]
    assert not handoff.keys() & {"files", "actions"}


def test_a_warning_names_the_chat_in_which_the_work_went_on(connect, in_thread):
    chat = in_thread([{"user": OLD_RULE}], hours_ago=2)
    later = in_thread([{"user": NEW_RULE}], hours_ago=1)
    assert later.id in resumed(connect("claude"), chat)["warning"]
    assert "warning" not in resumed(connect("claude"), later)


def test_a_rule_that_was_changed_in_the_chat_that_took_over_comes_last(project, connect):
    first = CodexChat(project, [{"user": OLD_RULE}], "limit")
    second = ClaudeChat(project, [{"user": NEW_RULE}], at=first.clock + 60)
    connect("claude", second.id).call("resume", chat=first.id)
    assert users_words(resumed(connect("copilot"), first)) == [
        (None, OLD_RULE),
        (second.id, NEW_RULE),
    ]


def test_a_later_chats_words_get_room_however_long_this_chat_is(connect, in_thread):
    chat = in_thread(
        [{"user": GOAL}, {"user": OLD_RULE}, *reported_chores(150), {"user": LAST}], hours_ago=2
    )
    in_thread([{"user": "kroner, actually"}], hours_ago=1)
    assert said(resumed(connect("claude"), chat))[-2:] == [LAST, "kroner, actually"]


def test_a_changed_rule_is_found_early_in_a_long_later_chat(connect, in_thread):
    chat = in_thread(
        [{"user": GOAL}, {"user": OLD_RULE}, *reported_chores(60), {"user": LAST}], hours_ago=2
    )
    change = "From now on keep the fares in kroner, never in euros."
    in_thread([*chores(5, 2), {"user": change}, *chores(150, 1)], hours_ago=1)
    words = said(resumed(connect("claude"), chat))
    assert [text for text in words if text in (OLD_RULE, LAST, change)] == [OLD_RULE, LAST, change]


def test_what_a_later_chat_opened_with_is_kept_however_it_is_worded(connect, in_thread):
    chat = in_thread(
        [{"user": GOAL}, {"user": OLD_RULE}, *reported_chores(60), {"user": LAST}], hours_ago=2
    )
    in_thread([{"user": "kroner, actually"}, *chores(150, 1)], hours_ago=1)
    assert "kroner, actually" in said(resumed(connect("claude"), chat))


def test_a_rule_that_a_later_chat_restores_in_the_same_words_comes_last(connect, in_thread):
    rule = "Always keep the fares in euros, whatever the port's own currency is."
    chat = in_thread([{"user": rule}, {"user": NEW_RULE}], hours_ago=2)
    in_thread([{"user": rule}], hours_ago=1)
    assert said(resumed(connect("claude"), chat))[-2:] == [NEW_RULE, rule]


def test_another_threads_words_stay_out(connect, in_thread):
    chat = in_thread([{"user": OLD_RULE}], hours_ago=2)
    in_thread([{"user": NEW_RULE}], hours_ago=1, thread="Payroll")
    handoff = resumed(connect("claude"), chat)
    assert said(handoff) == [OLD_RULE]
    assert "warning" not in handoff


def test_a_job_in_the_thread_is_not_a_later_chat(connect, standin, in_thread):
    chat = in_thread([{"user": OLD_RULE}], hours_ago=2)
    standin("codex", do.transcript({"assistant": "Counted."}), do.say("Counted."))
    connect("codex", chat.id).call(
        "delegate", summary="Count", tasks=[{"to": "codex", "task": "Count the cabins"}]
    )
    handoff = resumed(connect("claude"), chat)
    assert "Count the cabins" not in all_said(handoff)
    assert "warning" not in handoff


def test_a_chat_is_not_sent_its_own_words_from_the_thread(connect, in_thread):
    chat = in_thread([{"user": OLD_RULE}], hours_ago=2)
    caller = in_thread([{"user": NEW_RULE}], hours_ago=1)
    handoff = resumed(connect("codex", caller.id), chat)
    assert said(handoff) == [OLD_RULE]
    assert "warning" not in handoff


def test_a_chat_that_takes_the_work_back_is_sent_only_what_happened_elsewhere(project, connect):
    first = CodexChat(project, [{"user": OLD_RULE, "assistant": "Noted."}], "limit")
    second = ClaudeChat(
        project, [{"user": NEW_RULE, "assistant": "Converted."}], at=first.clock + 60
    )
    connect("claude", second.id).call("resume", chat=first.id)
    assert all_said(resumed(connect("codex", first.id), second)) == f"{NEW_RULE}\nConverted."


def test_a_chat_is_not_sent_its_own_words_as_the_threads_name(project, connect):
    first = CodexChat(project, [{"user": OLD_RULE}], "limit")
    second = ClaudeChat(project, [{"user": NEW_RULE}], at=first.clock + 60)
    assert connect("claude", second.id).call("resume", chat=first.id)["thread"]["name"] == OLD_RULE
    assert OLD_RULE not in str(resumed(connect("codex", first.id), second))


def test_a_chat_that_asks_for_itself_by_id_gets_its_own_words(project, connect):
    chat = CodexChat(project, [{"user": OLD_RULE}])
    assert said(resumed(connect("codex", chat.id), chat)) == [OLD_RULE]


def test_a_chat_that_was_continued_twice_has_the_users_words_in_their_order(acm, connect, project):
    said = ["Amounts are integer cents.", "Change of plan: use Decimal.", "Now add the tests."]
    first = CodexChat(project, [{"user": said[0]}], "limit", at=time.time() - 3000)
    for words, ago in ((said[1], 2000), (said[2], 1000)):
        sequel = ClaudeChat(project, [{"user": words}], at=time.time() - ago)
        connect("claude", sequel.id).call("resume", chat=first.id)
    messages = acm.json("resume", sequel.id)["messages"]
    assert [message["text"] for message in messages if message["role"] == "user"] == said
