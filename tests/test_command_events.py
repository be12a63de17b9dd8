"""A command is handed on as it ran: in its folder, with output that does not pass for another."""

import pytest

from support.chats import ClaudeChat, CodexChat, LegacyCodexChat
from support.reading import (
    OpenCodeStore,
    cursor_chat,
    cursor_reply,
    cursor_user,
    gemini_chat,
    opencode_tool,
)
from support.scenes import scene


def handoff_of(acm, project, *actions, form=ClaudeChat):
    return acm.json(
        "resume", form(project, [{"user": "Fix the fares.", "actions": actions}], "limit").id
    )


def in_claude(project, folder):
    chat = ClaudeChat(project, [{"user": "Fix the fares."}])
    chat.folder = folder
    chat.append(chat.run({"run": "go test ./..."}))
    return chat.id


def in_codex(project, folder):
    chat = CodexChat(project, [{"user": "Fix the fares."}])
    chat.folder = folder
    chat.append(chat.run({"run": "go test ./..."}))
    return chat.id


def in_legacy_codex(project, folder):
    chat = LegacyCodexChat(project, [{"user": "Fix the fares."}])
    chat.append(
        chat.tool(
            "exec_command", {"cmd": "go test ./...", "workdir": str(folder)}, "ok", exit_code=0
        )
    )
    return chat.id


def in_opencode(project, folder):
    store = OpenCodeStore()
    chat = store.session(project)
    store.message(chat, "user", "Fix the fares.")
    given = {"command": "go test ./...", "workdir": str(folder)}
    store.message(
        chat, "assistant", opencode_tool("bash", given, output="ok", metadata={"exit": 0})
    )
    return chat


def in_gemini(project, folder):
    given = {"command": "go test ./...", "dir_path": str(folder.relative_to(project))}
    call = {"name": "run_shell_command", "args": given, "status": "success"}
    return gemini_chat(
        project,
        {"type": "user", "content": "Fix the fares."},
        {"type": "gemini", "toolCalls": [call]},
    )


def in_cursor(project, folder):
    call = ("Shell", {"command": "go test ./...", "working_directory": str(folder)})
    return cursor_chat(project, cursor_user("Fix the fares."), cursor_reply("Testing.", call))


@pytest.mark.parametrize(
    "ran", [in_claude, in_codex, in_legacy_codex, in_opencode, in_gemini, in_cursor]
)
@pytest.mark.parametrize(
    ("folder", "command"), [("", "go test ./..."), ("fare api", "cd 'fare api' && go test ./...")]
)
def test_a_command_comes_with_the_folder_that_it_ran_in(acm, project, ran, folder, command):
    handoff = acm.json("resume", ran(project, project / folder))
    assert handoff["actions"][-1]["command"] == command
    assert handoff["commands"] == [command]


@pytest.mark.parametrize(
    ("command", "shown"), [("go vet", "cd api && go vet"), ("cd api && go vet",) * 2]
)
def test_claudes_shell_is_where_a_commands_result_says_unless_the_command_moved_it(
    acm, project, command, shown
):
    chat = ClaudeChat(project, [{"user": "Fix the fares."}])
    call, result = chat.run({"run": command})
    chat.append([call, result | {"cwd": str(project / "api")}])
    assert acm.json("resume", chat.id)["actions"][-1]["command"] == shown


@pytest.mark.parametrize("form", [ClaudeChat, CodexChat])
@pytest.mark.parametrize("lines", [200, 2000])
def test_a_listing_that_is_not_kept_does_not_pass_for_an_empty_one(acm, project, form, lines):
    looks = {"run": "git diff", "output": "+fare\n" * lines}, {"run": "git diff --cached"}
    handoff = handoff_of(acm, project, *looks, form=form)
    assert [action.get("output") for action in handoff["actions"]] == ["[…]", None]


def test_the_start_of_a_saved_output_does_not_pass_for_its_end(acm, project):
    notice = "Output too large (91KB). Full output saved to: /tmp/results/a.txt"
    output = (
        f"<persisted-output>\n{notice}\n\nPreview (first 2KB):\nok fares\n...\n</persisted-output>"
    )
    assert (
        handoff_of(acm, project, {"run": "make test", "output": output})["actions"][0]["output"]
        == notice
    )


@pytest.mark.parametrize(
    "verdict", ["Tests: 2 failed, 40 passed", "--- FAIL: TestRefund (0.01s)", "Found 3 errors."]
)
def test_a_verdict_that_noise_has_buried_is_brought_along(acm, project, verdict):
    output = f"running\n{verdict}\n" + "worker closed its connection\n" * 300
    failed = handoff_of(acm, project, {"run": "make test", "output": output, "exit": 1})["failed"]
    assert failed["output"].endswith(f"worker closed its connection\n[…] Further up: {verdict}")


def test_a_verdict_that_can_be_seen_is_not_repeated(acm, project):
    output = "running\n2 failed, 40 passed\nmake: *** [test] Error 1"
    assert (
        handoff_of(acm, project, {"run": "make test", "output": output, "exit": 2})["failed"][
            "output"
        ]
        == output
    )


def test_the_output_of_a_command_that_is_still_running_does_not_pass_for_its_verdict(acm, project):
    chat = scene("codex-legacy", project)
    running = "Process running with session ID 7\nOutput:\n"
    steps = [
        (
            "exec_command",
            {"cmd": "make test"},
            running + "ok fares",
            "ok fares\n(It was still running.)",
        ),
        (
            "write_stdin",
            {"session_id": 7},
            running + "ok cabins",
            "ok cabins\n(It was still running.)",
        ),
        (
            "write_stdin",
            {"session_id": 7},
            "Process exited with code 2\nOutput:\nFAIL refunds",
            "FAIL refunds",
        ),
    ]
    for tool, arguments, output, shown in steps:
        chat.use(tool, arguments, output)
        assert acm.json("resume", chat.id)["actions"][-1]["output"] == shown


def test_a_patch_that_was_cut_off_is_shown_as_having_no_result(acm, project):
    chat = LegacyCodexChat(project, [{"user": "Fix the fares."}], "unfinished")
    started, *_ = chat.edit({"edit": "fares.py"})
    chat.append([started])
    handoff = acm.json("resume", chat.id)
    assert handoff["actions"][-1]["tried"] == "edit fares.py"
    assert "files" not in handoff


def test_a_call_that_codex_has_moved_on_from_is_not_shown_as_its_last_step(acm, project):
    chat = LegacyCodexChat(project, [{"user": "Fix the fares."}], "unfinished")
    started, *_ = chat.run({"run": "make deploy"})
    chat.append([started])
    assert acm.json("resume", chat.id)["actions"][-1]["tried"] == "make deploy"
    chat.append(chat.say({"say": "Deployed; now the receipts."}))
    assert "actions" not in acm.json("resume", chat.id)


def test_a_progress_bar_shows_as_it_was_left(acm, project):
    output = "fetching\r\n 10%\r 55%\r100%\r\nsaved"
    handoff = handoff_of(acm, project, {"run": "make assets", "output": output})
    assert handoff["actions"][0]["output"] == "fetching\n100%\nsaved"


@pytest.mark.parametrize(
    ("command", "output"),
    [
        ("npx shadcn@latest add tabs", "Created 1 file"),
        ("golangci-lint --help", "Flags:"),
        ("command -v eslint", "/usr/bin/eslint"),
        ("chmod +x tools/lint", ""),
        ("FERRY_TEST_MODE=1 ./ferry list", "3 crossings"),
        ("cd tests && ./seed.sh", "Seeded"),
        (
            "pnpm biome check | tail -3",
            'ERR_PNPM_RECURSIVE_EXEC_FIRST_FAIL Command "biome" not found',
        ),
        ("pnpm test -- --only fares | tail -3", "No tests found, exiting with code 0"),
    ],
)
def test_a_command_that_checked_nothing_is_not_offered_as_a_check(acm, project, command, output):
    check = {"run": "pnpm test | tail -3", "output": "12 pass\n0 fail"}
    assert handoff_of(acm, project, {"run": command, "output": output}, check)["commands"] == [
        check["run"]
    ]


def test_a_failure_says_whether_files_were_edited_after_it(acm, project):
    failure = {
        "run": "make test",
        "output": "".join(f"case {n} of the fares\n" for n in range(99)),
        "exit": 2,
    }
    before = handoff_of(acm, project, {"edit": "fares.py"}, failure)
    after = handoff_of(acm, project, failure, {"edit": "fares.py"})
    assert "edited_since" not in before["failed"]
    assert after["failed"]["edited_since"] is True
    assert after["failed"]["output"].startswith("[…] case ")
    assert "## Still failing (exit 2)" in acm("resume", before["chat"])
    assert "## Failing before the last edits (exit 2)" in acm("resume", after["chat"])
