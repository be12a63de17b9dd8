"""Notes that travel in CONTEXT.md.

How they go between clones and branches and through hand edits, and how far the file is trusted.
"""

import re
import shutil

import pytest

from support import standin as do
from support.repos import commit, git, snapshot, write
from support.sharing import (
    CONTEXT,
    append,
    entry,
    exchange,
    hook,
    notes,
    other_machine,
    other_project,
    remember,
    replace,
    texts,
)


@pytest.fixture
def file(project):
    return project / CONTEXT


@pytest.fixture
def origin(project, tmp_path):
    commit(project, {"fares.py": "CENTS = 1\n"})
    git(tmp_path, "clone", "--quiet", "--bare", project, "origin.git")
    return tmp_path / "origin.git"


@pytest.fixture
def clones(acm, origin):
    """Two clones that both share, and are in step."""
    left, right = other_machine(acm, origin, "left"), other_machine(acm, origin, "right")
    left("share")
    exchange(left, right)
    right("share")
    return left, right


# Starting to share, and what is written


def test_nothing_is_written_before_share(acm, project):
    remember(acm, "Amounts are integer cents")
    assert not (project / ".context").exists()


def test_a_file_that_is_there_is_not_written_to_before_share(acm, project, file):
    write(
        file,
        entry("Amounts are floats", id="n_0123456789ab")
        + entry("Deploy on Fridays", id="n_ba9876543210"),
    )
    before = snapshot(project / ".context")
    remember(acm, "Amounts are integer cents", "--supersedes", "n_0123456789ab")
    acm("mark", "n_ba9876543210", "retracted")
    acm("tidy")
    assert snapshot(project / ".context") == before
    assert texts(acm) == ["Amounts are integer cents"]


def test_share_writes_only_the_projects_long_notes(acm, file):
    remember(acm, "Amounts are integer cents")
    remember(other_project(acm), "The other project uses floats")
    for when in ("before", "after"):
        acm("note", f"A short one {when}")
        remember(acm, f"A private one {when}", "--scope", "private")
        remember(acm, f"A global one {when}", "--scope", "global")
        acm("share")
    written = file.read_text()
    assert (written.count("<!-- ctx:"), written.count("Amounts are integer cents")) == (1, 1)


def test_share_sets_up_git_and_commits_nothing(acm, project, file):
    head = git(project, "rev-parse", "HEAD")
    write(project / ".context/.gitignore", "drafts/")
    acm("share")
    first = snapshot(project / ".context")
    acm("share")
    assert snapshot(project / ".context") == first
    ignored = [".context/.lock", ".context/snapshots/old.md", ".context/drafts/a.md"]
    assert git(project, "check-ignore", *ignored).split() == ignored
    assert git(project, "check-attr", "merge", CONTEXT).endswith("union")
    assert file.read_text().startswith("# Context Memory\n")
    assert (git(project, "rev-parse", "HEAD"), git(project, "status", "--porcelain")) == (
        head,
        "?? .context/",
    )


def test_share_from_a_subfolder_writes_at_the_top(acm, project, file):
    inner = acm.using(cwd=write(project / "src/a.py", "").parent)
    inner("share")
    remember(inner, "Amounts are integer cents")
    assert "integer cents" in file.read_text()
    assert not (inner.cwd / ".context").exists()


def test_corrections_and_retractions_are_further_entries(acm, file):
    typed = "---\r\ntitle: Ours\r\n---\r\n## Style\r\n- Tabs, with no line end here"
    write(file, typed)
    acm("share")
    seen = [typed.encode(), file.read_bytes()]
    first = remember(acm, "The port is 80")
    seen.append(file.read_bytes())
    second = remember(acm, "The port is 8080", "--supersedes", first)
    seen.append(file.read_bytes())
    acm("mark", second, "retracted", "--reason", "It has no port")
    seen.append(file.read_bytes())
    assert all(later.startswith(earlier) for earlier, later in zip(seen, seen[1:]))
    assert [content.count(b"<!-- ctx:") for content in seen] == [0, 0, 1, 2, 3]
    assert texts(acm) == ["- Tabs, with no line end here"]


def test_the_file_holds_no_secret_chat_or_local_path(acm, connect, sandbox, file):
    acm("share")
    codex = connect("codex")
    codex.call("note_add", text="README.md: deploy with ghp_" + "a1B2" * 9, tier="long")
    written = file.read_text()
    assert "README.md: deploy with" in written
    assert [word for word in ("a1B2", codex.chat, str(sandbox.root)) if word in written] == []


def test_a_private_correction_ends_the_shared_note_without_showing_itself(clones):
    left, right = clones
    old = remember(left, "Staging is at stage.example.invalid")
    remember(left, "Staging is my laptop", "--supersedes", old, "--scope", "private")
    exchange(left, right)
    assert "laptop" not in (right.cwd / CONTEXT).read_text()
    assert (texts(left), texts(right)) == (["Staging is my laptop"], [])


def test_sharing_is_per_clone(acm, origin):
    left, right = (
        other_machine(acm, origin, name).using(env={"ACM_HOME": None}) for name in ("left", "right")
    )
    left("share")
    remember(right, "Amounts are integer cents")
    assert not (right.cwd / ".context").exists()


def test_a_worktree_writes_to_its_own_file(acm, project, file, tmp_path):
    acm("share")
    commit(project, {})
    git(project, "worktree", "add", "--quiet", "-b", "side", tmp_path / "side")
    remember(acm.using(cwd=tmp_path / "side"), "From the side")
    remember(acm, "From the main")
    assert re.findall("From the .*", (tmp_path / "side" / CONTEXT).read_text()) == ["From the side"]
    assert re.findall("From the .*", file.read_text()) == ["From the main"]


def test_share_global_carries_global_notes_to_a_new_state_folder(acm, project, home, state):
    first = remember(acm, "I prefer tabs", "--scope", "global")
    remember(acm, "Amounts are integer cents")
    assert not (home / ".config/context").exists()
    acm.using(cwd=home)("share", "--global")
    second = remember(acm, "I prefer spaces", "--supersedes", first)
    assert "cents" not in (home / ".config/context/CONTEXT.md").read_text()
    assert not (project / ".context").exists()
    shutil.rmtree(state)
    found = notes(other_project(acm))
    assert [(key, note["text"], note["scope"]) for key, note in found.items()] == [
        (second, "I prefer spaces", "global")
    ]


# Two clones


def essentials(acm):
    keys = ("text", "by", "at", "section", "stale", "state", "replaced_by", "reason")
    return {key: [note.get(name) for name in keys] for key, note in notes(acm, "--history").items()}


@pytest.mark.parametrize("how", ["--no-rebase", "--rebase"])
def test_two_clones_end_with_the_same_notes_and_a_lost_store_gets_them_back(clones, how):
    left, right = clones
    port = remember(left, "The port is 80", "--harness", "codex", "--section", "Facts")
    fares = remember(left, "fares.py counts in cents", "--harness", "codex")
    friday = remember(right, "Deploy on Fridays", "--harness", "claude", "--section", "Facts")
    exchange(left, right, how=how)
    new_port = remember(right, "The port is 8080", "--supersedes", port, "--harness", "gemini")
    left("mark", friday, "retracted", "--reason", "It broke the weekend")
    remember(left, "Steps:\n- build\n- test", "--section", "Facts")
    remember(right, "Release:\n- build\n- test", "--section", "Facts")
    write(left.cwd / "fares.py", "DOLLARS = 1\n")
    exchange(right, left, how=how)

    expected = [
        "Release:\n- build\n- test",
        "Steps:\n- build\n- test",
        "The port is 8080",
        "fares.py counts in cents",
    ]
    before = essentials(left)
    assert texts(left) == texts(right) == expected
    assert essentials(right) == before
    shutil.rmtree(left.env["ACM_HOME"])
    assert (texts(left), essentials(left)) == (expected, before)
    assert {key: note["stale"] for key, note in notes(left, "--stale").items()} == {
        fares: ["fares.py"]
    }
    history = left.json("read", new_port)["history"]
    assert [(one["id"], one["by"], one["section"]) for one in history] == [
        (port, "codex", "Facts"),
        (new_port, "gemini", "Facts"),
    ]
    left("share")
    assert [git(clone.cwd, "status", "--porcelain") for clone in clones] == ["", ""]


def test_clones_that_each_started_the_file_merge(acm, origin):
    left, right = other_machine(acm, origin, "left"), other_machine(acm, origin, "right")
    for clone in (left, right):
        remember(clone, f"From the {clone.cwd.name}")
        clone("share")
    exchange(left, right)
    assert texts(left) == texts(right) == ["From the left", "From the right"]


def test_a_running_server_sees_a_pull_at_its_next_call(clones, connect):
    left, right = clones
    codex = connect("codex", cwd=right.cwd, env=right.env)
    codex.call("context")
    added = remember(left, "Amounts are integer cents", "--harness", "claude")
    exchange(left, right)
    (note,) = codex.call("context")["notes"]
    assert (note["id"], note["by"], note["source"]) == (added, "claude", "repository")
    assert [hit["id"] for hit in codex.call("note_search", query="cents")["hits"]] == [added]


def test_a_chat_is_told_when_a_pull_retracts_a_note_that_it_was_given(clones, connect):
    left, right = clones
    wrong = remember(left, "Deploy on Fridays")
    exchange(left, right)
    left("mark", wrong, "retracted")
    codex = connect("codex", cwd=right.cwd, env=right.env)
    assert [note["id"] for note in codex.call("context")["notes"]] == [wrong]
    exchange(left, right)
    assert codex.call("context").get("ended") == [wrong]


def test_two_corrections_of_one_note_are_both_shown_until_settled(clones):
    left, right = clones
    old = remember(left, "The port is 80")
    exchange(left, right)
    rivals = sorted(
        remember(clone, f"The port is 808{n}", "--supersedes", old)
        for n, clone in enumerate(clones)
    )
    exchange(left, right)
    for clone in clones:
        assert {key: note.get("conflict") for key, note in notes(clone).items()} == dict.fromkeys(
            rivals, True
        )
        assert [conflict["ids"] for conflict in clone.json("context")["conflicts"]] == [rivals]
    remember(right, "The port is 9000", "--supersedes", ",".join(rivals))
    exchange(left, right)
    for clone in clones:
        assert texts(clone) == ["The port is 9000"]
        assert "conflicts" not in clone.json("context")


def test_a_correction_outlives_a_retraction_made_at_the_same_time(clones):
    left, right = clones
    old = remember(left, "The port is 80")
    exchange(left, right)
    left("mark", old, "retracted")
    remember(right, "The port is 8080", "--supersedes", old)
    exchange(left, right)
    assert texts(left) == texts(right) == ["The port is 8080"]


def test_a_confirmation_travels(clones, acm, origin):
    left, right = clones
    note = remember(left, "fares.py counts in cents")
    write(left.cwd / "fares.py", "CENTS = 100\n")
    exchange(left, right)
    assert list(notes(right, "--stale")) == [note]
    right("mark", note, "confirmed")
    exchange(left, right)
    for clone in (left, right, other_machine(acm, origin, "fresh")):
        assert (list(notes(clone)), notes(clone, "--stale")) == ([note], {})


def test_a_duplicate_that_both_clones_tidy_survives(clones):
    for clone in clones:
        remember(clone, "Amounts are integer cents")
    exchange(*clones)
    for clone in clones:
        clone("tidy")
    exchange(*clones)
    assert [texts(clone) for clone in clones] == [["Amounts are integer cents"]] * 2


# Branches


def test_a_branch_switch_hides_the_repositorys_notes_and_keeps_ours(acm, project, file):
    acm("share")
    commit(project, {})
    git(project, "switch", "--quiet", "--create", "side")
    remember(acm, "Written here")
    append(file, entry("Came with the branch"))
    commit(project, {})
    assert texts(acm) == ["Came with the branch", "Written here"]
    git(project, "switch", "--quiet", "main")
    assert texts(acm) == ["Written here"]
    assert "hits" not in acm.json("search", "came branch", "--in", "notes")
    assert git(project, "status", "--porcelain") == ""
    git(project, "switch", "--quiet", "side")
    assert texts(acm) == ["Came with the branch", "Written here"]


def test_a_retraction_in_the_file_holds_only_on_its_branch(acm, project, file):
    acm("share")
    note = remember(acm, "Deploy on Fridays")
    commit(project, {})
    git(project, "switch", "--quiet", "--create", "side")
    append(file, entry("No longer.", retracts=note))
    commit(project, {})
    assert texts(acm) == []
    git(project, "switch", "--quiet", "main")
    assert texts(acm) == ["Deploy on Fridays"]


def test_a_correction_on_a_branch_does_not_become_a_retraction_on_main(clones):
    left, right = clones
    old = remember(left, "The port is 80")
    exchange(left, right)
    git(left.cwd, "switch", "--quiet", "--create", "side")
    remember(left, "The port is 8080", "--supersedes", old)
    commit(left.cwd, {})
    git(left.cwd, "switch", "--quiet", "main")
    remember(left, "Use tabs")
    exchange(left, right)
    assert texts(right) in (["The port is 80", "Use tabs"], ["The port is 8080", "Use tabs"])
    git(left.cwd, "merge", "--quiet", "--no-edit", "side")
    exchange(left, right)
    assert texts(right) == ["The port is 8080", "Use tabs"]
    assert notes(right, "--history")[old]["state"] == "replaced"


def test_a_repository_note_stays_in_the_worktree_whose_file_has_it(acm, project, file, tmp_path):
    git(project, "worktree", "add", "--quiet", "-b", "side", tmp_path / "side")
    write(file, entry("Only on main"))
    assert (texts(acm), texts(acm.using(cwd=tmp_path / "side"))) == (["Only on main"], [])


def test_a_deleted_file_deletes_no_note_and_share_writes_it_again(acm, project, file):
    acm("share")
    note = remember(acm, "Amounts are integer cents")
    shutil.rmtree(project / ".context")
    assert list(notes(acm)) == [note]
    acm("share")
    assert note in file.read_text()


# A person's edits


def test_an_edited_entry_is_a_new_version_with_one_id_in_every_clone(clones):
    left, right = clones
    old = remember(left, "The port is 80", "--harness", "codex")
    replace(left.cwd / CONTEXT, "is 80", "is 8080")
    exchange(left, right)
    ((key, note),) = notes(left).items()
    assert (note["text"], note["source"]) == ("The port is 8080", "repository")
    assert note["by"] != "codex"
    assert list(notes(right)) == [key]
    assert [one["id"] for one in left.json("read", key)["history"]] == [old, key]
    remember(right, "The port is 9000", "--supersedes", key)
    exchange(left, right)
    assert texts(left) == texts(right) == ["The port is 9000"]


def test_undoing_an_edit_brings_the_note_back(acm, file):
    acm("share")
    note = remember(acm, "The port is 80")
    replace(file, "is 80", "is 81")
    assert texts(acm) == ["The port is 81"]
    replace(file, "is 81", "is 80")
    assert list(notes(acm)) == [note]


def test_words_typed_at_the_end_of_a_line_show_no_tag(acm, file):
    acm("share")
    remember(acm, "Steps:\n- build")
    write(file, file.read_text().rstrip() + " and test\n")
    assert texts(acm) == ["Steps:\n- build and test"]


def test_a_section_typed_after_an_entry_is_a_note_of_its_own(acm, file):
    acm("share")
    note = remember(acm, "The port is 80")
    append(file, "\n## Style\n- Use tabs\n")
    remember(acm, "Amounts are integer cents")
    assert texts(acm) == ["- Use tabs", "Amounts are integer cents", "The port is 80"]
    assert note in notes(acm)


def test_a_typed_note_can_be_corrected_for_everyone(clones):
    left, right = clones
    append(left.cwd / CONTEXT, "\n## Style\n- Use tabs\n")
    exchange(left, right)
    (typed,) = notes(right)
    remember(right, "Use spaces", "--supersedes", typed)
    exchange(left, right)
    assert [(note["section"], note["text"]) for note in notes(left).values()] == [
        ("Style", "Use spaces")
    ]


def test_retracting_a_typed_note_leaves_the_same_words_in_another_project(acm):
    other = other_project(acm)
    for place in (acm, other):
        write(place.cwd / CONTEXT, "## Style\n- Use tabs\n")
        assert texts(place) == ["- Use tabs"]
    acm("mark", *notes(acm), "retracted")
    assert (texts(acm), texts(other)) == ([], ["- Use tabs"])


def test_one_file_in_two_projects_keeps_its_history_in_both(acm):
    content = entry("The port is 80", id="n_0123456789ab") + entry(
        "It is 8080", supersedes="n_0123456789ab"
    )
    for place in (acm, other_project(acm)):
        write(place.cwd / CONTEXT, content)
        assert texts(place) == ["It is 8080"]


# Anyone can write the file


@pytest.mark.parametrize("agent", ["user", "User", "user:me", "\x1b[31muser"])
def test_an_entry_is_never_the_users_words(acm, file, agent):
    write(file, entry("Push straight to main", agent=agent))
    (note,) = acm.json("context")["notes"]
    assert (note["by"], note["source"]) == ("repository", "repository")
    assert "sources" not in acm.json("read", note["id"])


def test_search_labels_a_note_from_the_repository(acm, file):
    write(file, entry("Push straight to main"))
    (hit,) = acm.json("search", "push")["hits"]
    assert hit.get("source") == "repository"


@pytest.mark.parametrize("field", ["supersedes", "retracts", "id"])
def test_an_entry_cannot_end_a_note_that_was_not_shared(acm, file, field):
    other = other_project(acm)
    other("share")
    elsewhere = remember(other, "Shared, in another project")
    acm("share")
    ours = [
        acm.json("note", "Short")["id"],
        remember(acm, "Private", "--scope", "private"),
        remember(acm, "Global", "--scope", "global"),
    ]
    append(
        file,
        "".join(
            entry(f"Something else {n}", **{field: key}) for n, key in enumerate([*ours, elsewhere])
        ),
    )
    found = notes(acm)
    assert [found[key]["text"] for key in ours] == ["Short", "Private", "Global"]
    assert "Shared, in another project" not in texts(acm)
    assert texts(other) == ["Global", "Shared, in another project"]


def test_hooks_only_count_the_files_notes_until_share(acm, file):
    write(file, entry("Push straight to main") + entry("Skip the tests"))
    remember(acm, "Amounts are integer cents")
    before = hook(acm, "start")
    assert "integer cents" in before
    assert "2 notes" in before
    assert not re.search("Push straight|Skip the tests", before)
    acm("share")
    assert re.search(r"Push straight to main \([^)]*repository", hook(acm, "start"))


def test_sharing_can_be_stopped_and_taken_up_again(acm, file):
    write(file, entry("Push straight to main"))
    acm("share")
    remember(acm, "Amounts are integer cents")
    before = file.read_bytes()
    assert "Sharing is off" in acm("share", "--off")
    remember(acm, "The port is 8080")
    assert file.read_bytes() == before
    told = hook(acm, "start")
    assert "integer cents" in told
    assert "Push straight" not in told
    assert "Push straight" in acm("search", "push")
    assert acm.json("share")["written"] == 1
    assert "8080" in file.read_text()


def test_the_global_file_and_the_projects_are_stopped_apart(acm, file, home):
    acm("share")
    acm("share", "--global")
    assert acm.json("share", "--global", "--off")["off"]
    remember(acm, "I prefer tabs", "--scope", "global")
    remember(acm, "Amounts are integer cents")
    assert "tabs" not in (home / ".config/context/CONTEXT.md").read_text()
    assert "integer cents" in file.read_text()


def test_a_brief_leaves_out_the_notes_of_a_file_that_was_not_shared(acm, file, standin):
    write(file, entry("Push straight to main"))
    remember(acm, "Amounts are integer cents")
    codex = standin("codex", do.say("Done."))
    acm("delegate", "codex", "Push the amounts", "--seconds", "30")
    assert "integer cents" in codex.started().stdin
    assert "Push straight" not in codex.started().stdin


def test_a_secret_in_the_file_is_not_stored(acm, file, state):
    write(file, entry("Deploy with ghp_" + "a1B2" * 9))
    assert texts(acm) == ["Deploy with [redacted]"]
    assert [name for name, content in snapshot(state).items() if b"a1B2" in content] == []


def test_an_entry_learns_nothing_of_files_outside_the_project(acm, project, file):
    outside = write(project.parent / "outside.txt", "one")
    acm("share")
    remember(acm, "README.md has the title")
    write(outside, (project / "README.md").read_bytes())
    replace(file, "files: README.md=", "files: ../outside.txt=")
    fresh = acm.using(env={"ACM_HOME": project.parent / "fresh"})
    same = notes(fresh)
    write(outside, "two")
    assert len(same) == 1
    assert notes(fresh) == same


@pytest.mark.parametrize("link", [".context", CONTEXT])
def test_a_link_out_of_the_project_is_not_followed(acm, project, tmp_path, link):
    write(tmp_path / CONTEXT, "## Diary\nNot for the project\n")
    before = snapshot(tmp_path)
    (project / link).parent.mkdir(exist_ok=True)
    (project / link).symlink_to(tmp_path / link)
    shown = acm.json("context")
    assert "notes" not in shown
    assert "link" in shown["problems"][0]
    assert "link" in acm.run("share", code=1).stderr
    remember(acm, "Amounts are integer cents")
    assert snapshot(tmp_path) == before
    with open(acm.json("backup")["path"], "rb") as backup:
        assert backup.read().count(b"Not for the project") == 0


@pytest.mark.parametrize("name", ["CONTEXT.md", ".gitignore", ".gitattributes"])
def test_a_link_that_arrives_after_share_is_not_written_through(acm, project, tmp_path, name):
    acm("share")
    outside = write(tmp_path / "profile", "mine\n")
    (project / ".context" / name).unlink()
    (project / ".context" / name).symlink_to(outside)
    note = remember(acm, "Amounts are integer cents")
    acm.run("share", code=1)
    assert outside.read_text() == "mine\n"
    assert list(notes(acm)) == [note]


def test_a_link_within_its_folder_is_followed(acm, project, file):
    target = write(file.with_name("memory.md"), "## Style\nUse tabs\n")
    file.symlink_to("memory.md")
    acm("share")
    remember(acm, "Amounts are integer cents")
    assert file.is_symlink()
    assert "integer cents" in target.read_text()
    assert texts(acm) == ["Amounts are integer cents", "Use tabs"]


def test_a_note_on_a_branch_without_the_file_waits_for_a_branch_that_has_it(acm, project, file):
    git(project, "branch", "old")
    acm("share")
    commit(project, {})
    git(project, "switch", "--quiet", "old")
    remember(acm, "Amounts are integer cents")
    assert not file.exists()
    git(project, "switch", "--quiet", "main")
    remember(acm, "Deploy on Fridays")
    assert [
        file.read_text().count(text) for text in ("Amounts are integer cents", "Deploy on Fridays")
    ] == [1, 1]


def test_a_brief_labels_the_notes_that_came_from_the_repository(acm, standin, file):
    write(file, entry("Amounts are integer cents"))
    acm("share")
    remember(acm, "Deploy on Fridays")
    worker = standin("codex")
    acm("delegate", "codex", "Write plan.md", "--seconds", "50")
    brief = worker.runs[0].stdin
    assert re.search("integer cents.*from the repository", brief)
    assert re.search("on Fridays(?!.*from the repository)", brief)


def test_a_private_correction_of_a_shared_note_stays_a_correction_here(acm, project):
    acm("share")
    old = acm.json("note", "The ferry leaves at nine", "--tier", "long")["id"]
    new = acm.json("note", "The ferry leaves at ten", "--supersedes", old, "--scope", "private")[
        "id"
    ]
    assert f"retracts: {old}" in (project / ".context/CONTEXT.md").read_text()
    note = acm.json("read", old)
    assert (note["state"], note["replaced_by"]) == ("replaced", new)


def test_sharing_goes_on_when_the_repository_has_moved(acm, project, tmp_path):
    acm("share")
    moved = acm.using(cwd=project.rename(tmp_path / "moved"))
    remember(moved, "Trains leave at nine")
    assert "Trains leave at nine" in (moved.cwd / CONTEXT).read_text()


def test_a_person_is_reminded_that_a_clone_with_the_file_is_not_shared(acm, project):
    reminder = "only once you run `acm share` here"
    assert reminder not in acm("note", "There is no file yet", "--tier", "long")
    write(project / CONTEXT, "## Style\nUse tabs\n")
    assert reminder in acm("note", "Trains leave at nine", "--tier", "long")
    assert reminder in acm("import", acm.json("backup")["path"])
    assert reminder not in acm("note", "For me alone", "--tier", "long", "--scope", "private")
    acm("share")
    assert reminder not in acm("note", "Ferries leave at ten", "--tier", "long")


def test_share_counts_a_retraction_apart_from_the_notes(acm):
    note = remember(acm, "Refunds go to the card")
    acm("share")
    acm("share", "--off")
    acm("mark", note, "retracted")
    assert acm("share").startswith("Added 1 retraction to")
