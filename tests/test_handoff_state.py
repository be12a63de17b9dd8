"""What a handoff says of the work's state: git, the commands that build it, and the to-do list."""

import subprocess

import pytest

from support.chats import ClaudeChat, CodexChat
from support.handoffs import GOAL, LAST, all_said, chores
from support.repos import commit, git, write

TO_DO = {"plan": [["Import the fares", "completed"], ["Print the receipts", "pending"]]}


@pytest.fixture
def handoff(acm, project):
    """Gives the handoff of one turn with these actions."""

    def handoff(*actions, folder=project, **options):
        return acm.json(
            "resume", ClaudeChat(folder, [{"user": LAST, "actions": actions}], **options).id
        )

    return handoff


# Git


@pytest.fixture
def diverged(project):
    """The project is on the branch fares, which has changed the same line as main."""
    git(project, "branch", "fares")
    commit(project, {"README.md": "# By train\n"})
    git(project, "switch", "--quiet", "fares")
    commit(project, {"README.md": "# By ferry\n"})


@pytest.fixture
def remote(project, tmp_path):
    git(tmp_path, "init", "--quiet", "--bare", "remote.git")
    git(project, "remote", "add", "origin", tmp_path / "remote.git")
    git(project, "push", "--quiet", "--set-upstream", "origin", "main")


def run_into_conflict(folder, *command):
    stopped = subprocess.run(["git", *command, "main"], cwd=folder, capture_output=True, text=True)
    assert "CONFLICT" in stopped.stdout


@pytest.mark.parametrize("command", ["rebase", "rebase --apply", "merge", "cherry-pick"])
def test_an_operation_that_is_stopped_on_a_conflict_is_named_with_its_branch(
    project, diverged, handoff, command
):
    run_into_conflict(project, *command.split())
    assert handoff()["git"] == {
        "branch": "fares",
        "in_progress": command.split()[0],
        "conflicts": ["README.md"],
        "uncommitted": ["README.md"],
    }


def test_a_merge_is_in_progress_until_it_is_committed(project, diverged, handoff):
    run_into_conflict(project, "merge")
    write(project / "README.md", "# By both\n")
    git(project, "add", "README.md")
    assert handoff()["git"] == {
        "branch": "fares",
        "in_progress": "merge",
        "uncommitted": ["README.md"],
    }
    git(project, "commit", "--quiet", "--no-edit")
    assert handoff()["git"] == {"branch": "fares"}


@pytest.mark.parametrize(
    "action", [{"edit": "README.md"}, {"run": "git rebase main", "exit": 1}], ids=["edit", "run"]
)
def test_a_rebase_in_the_chats_own_worktree_is_told_apart_from_this_one(
    project, diverged, handoff, tmp_path, action
):
    side = tmp_path / "side"
    git(project, "switch", "--quiet", "main")
    git(project, "worktree", "add", "--quiet", side, "fares")
    run_into_conflict(side, "rebase")
    result = handoff(action, folder=side, branch="fares")
    assert result["git"] == {"branch": "main"}
    assert result["worktree"] == {
        "path": str(side),
        "branch": "fares",
        "in_progress": "rebase",
        "conflicts": ["README.md"],
        "uncommitted": ["README.md"],
    }


@pytest.mark.parametrize("branch", ["main", "never-pushed"])
def test_commits_are_listed_until_they_are_pushed(project, remote, handoff, branch):
    git(project, "switch", "--quiet", "--force-create", branch)
    commit(project, {"fares.py": ""}, "Add the fares")
    commit(project, {"cabins.py": ""}, "Add the cabins")
    assert handoff()["git"]["unpushed"] == git(project, "log", "-2", "--format=%h %s").split("\n")
    git(project, "push", "--quiet", "origin", branch)
    assert handoff()["git"] == {"branch": branch}


def test_a_long_run_of_unpushed_commits_is_counted(project, remote, handoff):
    for number in range(30):
        commit(project, {}, f"Price the cabins on deck {number}")
    state = handoff()["git"]
    assert state["unpushed"][0].endswith("deck 29")
    assert len(state["unpushed"]) + state["more_unpushed"] == 30


def test_nothing_is_unpushed_where_there_is_no_remote(project, handoff):
    commit(project, {"fares.py": ""})
    assert handoff()["git"] == {"branch": "main"}


def test_the_chats_branch_is_named_when_another_is_checked_out(handoff):
    assert handoff(branch="fares")["branch"] == "fares"
    assert "branch" not in handoff(branch="main")


# How it is built and tested


@pytest.mark.parametrize(
    "command",
    [
        "make test",
        "cd api && FARES_DB=memory go test ./... -run 'Refund|Fare'",
        "uv run --with pytest-xdist pytest -n 4 tests/unit 2>&1 | tail -20",
        "cargo clippy --all-targets -- -D warnings",
        "./gradlew :app:build",
    ],
)
def test_a_command_that_worked_once_is_given_whole(acm, project, command):
    chat = CodexChat(project, [{"user": GOAL, "actions": [{"run": command}]}, *chores(5)])
    assert acm.json("resume", chat.id)["commands"] == [command]


@pytest.mark.parametrize(
    "action",
    [
        {"run": "python3 - <<'EOF'\nimport fares\nmake = fares.build()\nprint(make)\nEOF"},
        {"run": "cat > check.sh <<'EOF'\nnpm test\nEOF"},
        {"run": "for deck in 1 2; do make test DECK=$deck; done"},
        {"run": "git commit -m 'Fix the build; make test passes'"},
        {"run": "grep -rn test src | head"},
        {"run": "make tset", "exit": 2},
        {"run": "pytest | tail", "output": "bash: pytest: command not found"},
    ],
    ids=["script", "written file", "loop", "commit", "search", "failed", "failed in a pipe"],
)
def test_fragments_chores_and_failures_are_not_how_it_is_built(handoff, action):
    assert handoff(action, action, {"run": "make lint"})["commands"] == ["make lint"]


@pytest.mark.parametrize("command", ["npm install left-pad@latest", "docker pull postgres:latest"])
def test_fetching_the_latest_version_is_not_a_test(handoff, command):
    assert handoff({"run": command}, {"run": "make lint"})["commands"] == ["make lint"]


def test_a_command_is_given_once_whatever_it_was_piped_to(handoff):
    runs = [{"run": f"npm test{pipe}"} for pipe in (" | tail -5", " 2>&1 | grep fail", "")]
    assert handoff(*runs)["commands"] == ["npm test"]


def test_the_whole_suite_comes_before_single_tests_of_which_a_few_are_enough(handoff):
    singles = [{"run": f"go test ./fares -run TestCabin{number}"} for number in range(9)]
    commands = handoff({"run": "go test ./..."}, *singles)["commands"]
    assert commands == ["go test ./...", singles[8]["run"], singles[7]["run"]]


def test_many_runs_of_single_tests_do_not_push_out_the_build(handoff):
    runs = [{"run": f"go test ./fares -run TestCabin{number}"} for number in range(60)]
    assert "go build ./..." in handoff({"run": "go build ./..."}, *runs, *runs)["commands"]


# The to-do list


def test_a_to_do_list_from_the_turn_before_still_stands(acm, project):
    chat = CodexChat(project, [{"user": GOAL, "actions": [TO_DO]}, {"user": "continue"}], "limit")
    assert acm.json("resume", chat.id)["plan"] == [
        {"text": "Import the fares", "done": True},
        {"text": "Print the receipts", "done": False},
    ]


@pytest.mark.parametrize("form", [ClaudeChat, CodexChat])
def test_a_to_do_list_that_was_left_long_ago_is_dated(acm, project, form):
    result = acm.json("resume", form(project, [{"user": GOAL, "actions": [TO_DO]}, *chores(12)]).id)
    (dated,) = [
        message for message in result["messages"] if "Print the receipts" in message["text"]
    ]
    assert "12 turns" in dated["text"]
    assert dated["role"] != "user"
    assert "plan" not in result


def test_a_finished_to_do_list_that_was_left_long_ago_is_dropped(acm, project):
    finished = {"plan": [["Import the fares", "completed"]]}
    result = acm.json(
        "resume", CodexChat(project, [{"user": GOAL, "actions": [finished]}, *chores(12)]).id
    )
    assert "plan" not in result
    assert "Import the fares" not in all_said(result)


def test_a_long_to_do_list_gives_up_its_finished_steps_first(handoff):
    finished = [[f"Price the cabins on deck {number}", "completed"] for number in range(60)]
    steps = handoff({"plan": [*finished, ["Print the receipts", "pending"]]})["plan"]
    assert steps[-1] == {"text": "Print the receipts", "done": False}
