"""A job's worktree gets the ignored files that .worktreeinclude lists."""

import venv
from pathlib import Path

import pytest

from support import standin as do
from support.jobs import Boss
from support.repos import commit, git, write


@pytest.fixture
def boss(acm, project):
    commit(project, {".gitignore": ".env\n.venv/\nbuild/\n"})
    write(
        project / ".worktreeinclude",
        "\ufeff# for jobs\r\n.env\r\n.venv/\r\n!*.big\r\nREADME.md\r\n",
    )
    write(project / ".env", "MODE=test\n")
    write(project / ".venv/bin/check", "#!/bin/sh\necho checked\n").chmod(0o755)
    (project / ".venv/bin/alias").symlink_to("check")
    write(project / "build/out", "stale\n")
    return Boss(acm)


def test_what_is_listed_is_there_and_the_rest_is_pointed_to(boss, standin, project):
    worker = standin("codex", do.run(".venv/bin/alias; cat .env; ls"), do.edit("plan.md"))
    job = boss.run("codex", worktree=True)
    (run,) = worker.runs
    assert run.ran[0]["output"] == "checked\nMODE=test\nREADME.md\n"
    assert f"The main checkout is {project}." in run.stdin
    assert (job["files"], job.get("ignored_files")) == (["plan.md"], None)


def test_a_virtual_environment_runs_the_jobs_code_and_not_the_users(boss, standin, project):
    commit(project, {"src/trip.py": "CITY = 'Kyoto'\n"})
    venv.create(project / ".venv", symlinks=True)
    (packages,) = project.glob(".venv/lib/*/site-packages")
    write(packages / "__editable__.trip.pth", f"{project}/src\n{project}-tools\n{project}/build\n")
    script = f"#!{project}/.venv/bin/python\nimport trip; print(trip.CITY)\n"
    write(project / ".venv/bin/city", script).chmod(0o755)
    steps = do.edit("src/trip.py", "CITY = 'Nara'\n"), do.run(".venv/bin/city")
    worker = standin("codex", *steps, do.run("cat .venv/lib/*/*/*.pth"))
    job = boss.run("codex", worktree=True)
    city, paths = (ran["output"].split() for ran in worker.runs[0].ran)
    assert city == ["Nara"]
    assert paths == [f"{job['worktree']}/src", f"{project}-tools", f"{project}/build"]
    assert "kept" not in boss.control(job, "merge")
    assert (project / ".venv/bin/city").read_text() == script


def test_a_list_in_utf16_is_named(boss, standin, project):
    (project / ".worktreeinclude").write_text(".env\n", "utf-16")
    standin("codex")
    tasks = [{"to": "codex", "task": "Plan", "worktree": True}]
    assert "not UTF-8" in boss.call("delegate", summary="Plan", tasks=tasks)["problems"][0]


def test_the_copies_hold_up_no_merge_whatever_the_user_has_done_since(boss, standin, project):
    standin("codex", do.edit("plan.md"), do.run("rm .venv/bin/alias"))
    job = boss.run("codex", worktree=True)
    write(project / ".env", "MODE=live\n")
    assert "kept" not in boss.control(job, "merge")
    assert not Path(job["worktree"]).exists()
    assert (project / ".env").read_text() == "MODE=live\n"
    assert (project / ".venv/bin/alias").is_symlink()


def test_acm_commits_none_even_when_it_is_no_longer_ignored(boss, standin, project):
    standin("codex", do.edit(".gitignore", "build/\n"))
    job = boss.run("codex", worktree=True)
    assert git(project, "ls-tree", "-r", "--name-only", job["branch"]).split() == [
        ".gitignore",
        "README.md",
    ]
    assert "MODE" not in job["diff"]


def test_what_a_command_changed_in_them_is_kept(boss, standin, project):
    standin("codex", do.run("echo MORE=1 >> .env; touch .venv/new"))
    merged = boss.control(boss.run("codex", worktree=True), "merge")
    assert merged["kept"] == [".env, which git ignores", ".venv/, which git ignores"]
    assert (project / ".env").read_text() == "MODE=test\n"


def test_an_edit_of_one_is_merged_unless_the_user_has_changed_it_too(boss, standin, project):
    standin("codex", do.edit(".env", "MODE=job\n"))
    job = boss.run("codex", worktree=True)
    write(project / ".env", "MODE=live\n")
    assert ".env" in boss.error("job", id=job["id"], action="merge")["message"]
    write(project / ".env", "MODE=test\n")
    boss.control(job, "merge")
    assert (project / ".env").read_text() == "MODE=job\n"


def test_the_users_own_is_never_deleted(boss, standin, project):
    standin("codex", do.edit(".env", "MODE=job\n")).then(do.run("rm .env"))
    job = boss.control(boss.run("codex", worktree=True), "reply", "Drop it")
    boss.control(job, "merge")
    assert (project / ".env").read_text() == "MODE=test\n"
