"""Secrets stop at the door, and what only looks like one gets through.

All the secrets are made up as the tests run.
"""

import json
import random
import string

import pytest

from bench import redaction
from support import inner
from support import standin as do
from support.chats import FORMS
from support.faults import holding
from support.store import sql

ALPHANUMERIC, UPPER, HEX = (
    string.ascii_letters + string.digits,
    string.ascii_uppercase + "234567",
    "0123456789abcdef",
)
DASHES = "-" * 5
# How it is written, with a place for its random part; that part's length and letters.
FORMS_OF_SECRET = {
    "openai": ("sk" + "-proj-{}", 48, ALPHANUMERIC),
    "anthropic": ("sk" + "-ant-api03-{}", 80, ALPHANUMERIC),
    "github": ("gh" + "p_{}", 36, ALPHANUMERIC),
    "github-fine": ("github" + "_pat_{}", 60, ALPHANUMERIC),
    "gitlab": ("gl" + "pat-{}", 20, ALPHANUMERIC),
    "slack": ("xo" + "xb-1234567890-{}", 24, ALPHANUMERIC),
    "slack-hook": ("https://hooks.slack" + ".com/services/T0000/B0000/{}", 24, ALPHANUMERIC),
    "aws-id": ("AK" + "IA{}", 16, UPPER),
    "aws-secret": ("aws_secret_access_key = {}", 40, ALPHANUMERIC),
    "google": ("AI" + "za{}", 35, ALPHANUMERIC),
    "stripe": ("sk" + "_live_{}", 24, ALPHANUMERIC),
    "npm": ("np" + "m_{}", 36, ALPHANUMERIC),
    "hugging-face": ("h" + "f_{}", 34, string.ascii_letters),
    "jwt": ("ey" + "JhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxMjM0In0.{}", 43, ALPHANUMERIC),
    "pem": (
        f"{DASHES}BEGIN RSA PRIVATE KEY{DASHES}\n{{}}\n{DASHES}END RSA PRIVATE KEY{DASHES}",
        64,
        ALPHANUMERIC,
    ),
    "url": ("postgres://admin:{}@db.example.invalid/app", 14, ALPHANUMERIC),
    "url-no-user": ("redis://:{}@cache.example.invalid", 14, ALPHANUMERIC),
    "url-query": ("https://example.invalid/v1?access_token={}&page=2", 32, HEX),
    "bearer": ("Authorization: Bearer {}", 40, HEX),
    "basic": ("Authorization: Basic {}==", 22, ALPHANUMERIC),
    "header": ("X-Api-Key: {}", 32, HEX),
    "cookie": ("Cookie: sessionid={}", 32, HEX),
    "env": ("export DB_PASSWORD={}", 14, string.ascii_lowercase),
    "env-key": ("MAILER_KEY={}", 32, HEX),
    "json": ('{{"client_secret": "{}"}}', 32, HEX),
    "yaml": ("password: {}", 14, ALPHANUMERIC),
    "code": ("apiKey = '{}'", 32, HEX),
    "flag": ("deploy --token {}", 32, HEX),
    "curl": ("curl -u admin:{} https://example.invalid", 14, ALPHANUMERIC),
    "connection": ("Server=db;User Id=sa;Password={};Encrypt=true", 14, ALPHANUMERIC),
    "azure": ("AccountName=trip;AccountKey={}==", 86, ALPHANUMERIC),
    "prose-reversed": ("unzip it with {} as the archive password", 14, ALPHANUMERIC),
    "prose-short": ("the admin pw is {}", 14, ALPHANUMERIC),
    "prose": ("the staging password is {}", 14, ALPHANUMERIC),
}


def made_up(kind):
    _, length, letters = FORMS_OF_SECRET[kind]
    rng = random.Random(kind)
    return "".join(rng.choices(letters, k=length - 1)) + letters[-1]


SECRETS = {kind: made_up(kind) for kind in FORMS_OF_SECRET}
LINES = {kind: form.format(SECRETS[kind]) for kind, (form, _, _) in FORMS_OF_SECRET.items()}
COMMIT, UUID = "802e96511d15fd2df7d8b1afad5760e8a969e216", "0898b227-30d5-4afc-9394-d8e4889ece4a"
PLANTED = "\n".join([f"Landmark {COMMIT} {UUID}", *LINES.values()])
TOKEN = LINES["github"]

ORDINARY = f"""\
Fixed in {COMMIT}, see also 802e965.
The token parser broke in commit {COMMIT}
The idempotency key is {UUID}
cache_key = "{UUID}"
image: app@sha256:9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08
"integrity": "sha512-\
z4PhNX7vuL3xVChQ1m2AB9Yg5AULVxXcg/SpIdNs6c5H0NE8XYXysP+DGNKHfuwvY7kxvUdBeoGlODJ6+SfaPg=="
example.invalid/oauth2 v0.3.1 h1:tsimM75w1tF6uws5rbeHzIWxEqElMehnc7iW793zsZs=
The host key is SHA256:uNiVztksCsDhcc0u9e8BujQXVUpKZIDTMczCvj3tD2s
OAuth2Token is the token class
token = get_token(request)
token = tokens[index + 1]
password = os.environ["DB_PASSWORD"]
password = form.cleaned_data.password
self.password = password
connect(user=user, password=password, host=host)
login(token=token2)
def login(username: str, password: str, token: Optional[str] = None) -> bool:
const apiKey = process.env.API_KEY;
let token: Token<'a> = lexer.next()?;
secret: Uint8Array
token: Vec<u8>
Fix the login bug: revert {COMMIT}. Then fix login for the tenant {UUID}
from dapi_client_configuration_loader import load
All tests pass at {COMMIT}, and the auth fix was committed as {COMMIT}
access_token: OAuth2Token
"password": "Enter your password"
ENABLE_AUTH=enabled
secret: tls-cert-v2
first_pass = "collect symbols"
MAX_TOKEN=100_000
The login goes through Web3Auth, and GetKeySet has the keys.
"login":"dev","node_id":"MDQ6VXNlcjEyMzQ1Njc4OQ7xk2Lp"
https://docs.example.invalid/document/d/1aK9xQ2mZ7vB4nR8tY3wL6pD0sF5gH/edit
if token == "identifier":
if (password === confirmation) return true;
token := base64.StdEncoding.EncodeToString(raw)
max_tokens = 4096
MAX_TOKENS=100000
eos_token = "<|endoftext|>"
token_type: "Bearer"
export API_KEY=$API_KEY
GITHUB_TOKEN: ${{{{ secrets.GITHUB_TOKEN }}}}
API_KEY=<your key here>
PWD=/home/dev/trip
private_key: ~/.ssh/id_ed25519
Authorization: Bearer $TOKEN
postgres://app:${{DB_PASSWORD}}@db/app
git clone ssh://git@example.invalid:2222/team/trip.git
http://localhost:3000/@vite/client
https://example.invalid/search?q=token&page=2
docker login --password-stdin registry.example.invalid
pip install scikit-learn sk-video-processing-utilities
The task-queue-worker-configuration-v2 flag is off.
The password is required, and the token is refreshed every 3600 seconds.
Reset password: click the link in the email.
The secret: nobody reads the logs.
Passwords are hashed with argon2id; the password is bcrypt-hashed in the old table.
The key function is parseHTTPResponseHeadersV2WithRetry in src/auth/token_store.py
tests/test_auth.py::test_token_is_refreshed_after_401 PASSED
FAILED tests/test_login.py::test_password - AssertionError: expected 200
SyntaxError: Unexpected token: u0041
credentials: "same-origin"
ssh-keygen -t ed25519 writes the private key to disk
{DASHES}BEGIN PUBLIC KEY{DASHES}
密码必须至少八位，token 每小时刷新。""".split("\n")


def leaks(replies, state):
    """The kinds of secret that are in the replies or under the state folder, with where."""
    said = json.dumps(replies).lower()
    places = {
        kind: ["a reply"] * (value.lower() in said) + holding(state, value)
        for kind, value in SECRETS.items()
    }
    return {kind: found for kind, found in places.items() if found}


def assert_clean(replies, state):
    assert not (found := leaks(replies, state)), str(found)
    assert COMMIT in json.dumps(replies)
    assert UUID in json.dumps(replies)
    assert holding(state, COMMIT)


@pytest.fixture
def kept(connect):
    """kept(text) is what a note of that text holds."""
    server = connect("claude")
    return lambda text: server.call("read", id=server.call("note_add", text=text)["id"])["text"]


@pytest.mark.parametrize("frame", ["{}", "Use this: {} (from the vault).", "请用 {} 登录", "`{}`"])
def test_each_kind_of_secret_is_taken_out_of_a_note(kept, frame):
    stored = {kind: kept(frame.format(line)) for kind, line in LINES.items()}
    assert {kind: text for kind, text in stored.items() if SECRETS[kind][-10:] in text} == {}
    assert all("[redacted]" in text for text in stored.values())


def test_ordinary_code_and_prose_survive(kept):
    assert {line: stored for line in ORDINARY if (stored := kept(line)) != line} == {}


def test_what_stands_around_a_secret_survives(kept):
    assert kept(LINES["url"]) == "postgres://admin:[redacted]@db.example.invalid/app"
    assert kept(f"Before {TOKEN}, after.") == "Before [redacted], after."
    assert kept(f"https://example.invalid/raw/{TOKEN}") == "https://example.invalid/raw/[redacted]"
    assert kept(LINES["url-query"]) == "https://example.invalid/v1?access_token=[redacted]&page=2"
    assert kept(f"{LINES['pem']}\nThen restart.") == "[redacted]\nThen restart."


def test_redacting_twice_changes_nothing(kept):
    once = kept(PLANTED)
    assert kept(once) == once


@pytest.mark.parametrize("form", FORMS)
def test_secrets_in_a_chat_reach_no_reply_and_no_file(acm, project, state, connect, tmp_path, form):
    actions = [{"run": line, "output": f"refused: {line}", "exit": 1} for line in LINES.values()]
    actions += [{"plan": [[f"Rotate {TOKEN}", "pending"]]}, {"edit": f"{TOKEN}.txt"}]
    turns = [{"user": f"{TOKEN} {PLANTED}", "assistant": PLANTED, "actions": actions}]
    chat = FORMS[form](project, turns, "limit", at=None)
    chat.add([{"user": "Go on", "actions": actions[-3:], "at": chat.clock + 3590}], "limit")
    server, own = connect("gemini"), connect(form.partition("-")[0], chat.id)
    start = json.dumps({"session_id": "new", "cwd": str(project), "source": "startup"})
    compacted = json.dumps({"session_id": chat.id, "cwd": str(project), "source": "compact"})
    replies = [
        acm("hook", "start", "--harness", "claude", stdin=start),
        acm("hook", "start", "--harness", own.agent, stdin=compacted),
        server.call("context"),
        server.call("chats"),
        server.call("read", id=f"{chat.id}#1-60"),  # from the transcript
        server.call("note_search", query="landmark refused rotate", limit=50),
        server.call("read", id=f"{chat.id}#1-60"),  # from the copy
        server.call("read", id=own.call("note_add", text="From what was just said")["id"]),
        server.call(
            "read", id=server.call("note_add", text="Cited", sources=[f"{chat.id}#1-20"])["id"]
        ),
        server.call("resume", chat=chat.id),
        acm("resume", chat.id),
        acm("resume", chat.id, "--out", tmp_path / "handoff"),
        (tmp_path / "handoff").read_text(),
        acm("backup"),
    ]
    assert_clean(replies, state)


def test_secrets_in_notes_threads_and_records_reach_no_reply_and_no_file(
    acm, project, state, connect
):
    acm("share")
    server = connect("claude")
    server.call("context", thread=f"Rotate {TOKEN}")
    note = server.call("note_add", text=PLANTED, section=TOKEN, tier="long")["id"]
    metadata = {
        "password": SECRETS["yaml"],
        "steps": [{"line": LINES["url"]}],
        TOKEN: 1,
        "api_key": [SECRETS["code"]],
    }
    record = server.call(
        "record",
        action_type="deploy",
        summary=PLANTED,
        outcome=PLANTED,
        event_key=TOKEN,
        metadata=metadata,
    )
    replies = [
        server.call("note_search", query="landmark"),
        server.call("note_mark", id=note, as_="useful", reason=PLANTED),
        server.call("note_mark", id=note, as_="retracted", reason=PLANTED),
        server.call("read", id=note),
        server.call("read", id=record["id"]),
        server.call("context", full=True),
        server.error("read", id=TOKEN),
        acm.run("mark", TOKEN, "useful", code=1).stderr,
        acm("log"),
        (project / ".context/CONTEXT.md").read_text(),
    ]
    assert_clean(replies, state)


def test_secrets_in_an_imported_file_are_not_stored(acm, state, tmp_path):
    (tmp_path / "CONTEXT.md").write_text(f"## Access\n\n{PLANTED}\n")
    acm("import", tmp_path / "CONTEXT.md")
    assert_clean([acm("notes")], state)


@pytest.mark.parametrize("agent", ["codex", "claude", "opencode"])
def test_secrets_in_a_job_reach_no_reply_no_brief_and_no_file(acm, state, connect, standin, agent):
    commands = [do.command(line, f"refused: {line}", 1) for line in LINES.values()]
    worker = standin(
        agent,
        *commands,
        do.stderr(PLANTED),
        do.emit(PLANTED),
        do.say(f"{PLANTED}\nQUESTION: {TOKEN}?"),
    )
    worker.then(do.say(PLANTED), do.stderr(PLANTED), do.exit(3))
    server = connect("gemini")
    task = {"to": agent, "task": PLANTED, "done_when": PLANTED, "context": PLANTED}
    (blocked,) = server.call("delegate", summary=f"Rotate {TOKEN}", tasks=[task])["jobs"]
    (failed,) = server.call("job", id=blocked["id"], action="reply", text=PLANTED)["jobs"]
    assert (blocked["state"], failed["state"]) == ("blocked", "failed")
    replies = [
        blocked,
        failed,
        server.call("read", id=failed["id"]),
        server.call("context", full=True),
        acm("status"),
    ]
    replies += [acm("watch", failed["id"]), *([run.stdin, run.argv] for run in worker.runs)]
    assert_clean(replies, state)


def test_a_key_in_the_callers_environment_is_not_stored(acm, state, standin):
    worker = standin("codex", do.run("env"), do.say(f"{COMMIT} {UUID}"))
    replies = [
        acm.using(env={"OPENAI_API_KEY": LINES["openai"]}).json("delegate", "codex", "Look around")
    ]
    assert SECRETS["openai"] in worker.runs[0].ran[0]["output"]
    assert_clean(replies, state)


@pytest.mark.parametrize("kind", ["url", "github", "env"])
def test_cutting_a_text_short_does_not_bare_part_of_a_secret(project, state, connect, kind):
    """Whatever length is kept of a command or its output, one of these cuts through the secret."""
    line, pad = LINES[kind], "pad " * 2000
    cuts = [
        length - len(line) + shift
        for length in (300, 1200, 2000, 4000, 6000)
        for shift in (4, 14, 26)
    ]
    actions = [
        {"run": f"{pad[:cut]} {line}", "output": f"{line} {pad[:cut]}", "exit": 1} for cut in cuts
    ]
    chat = FORMS["claude"](project, [{"user": f"{pad[:130]} {line}", "actions": actions}])
    server = connect("codex")
    said = json.dumps([server.call("resume", chat=chat.id), server.call("chats")])
    for part in (SECRETS[kind][:8], SECRETS[kind][-8:]):
        assert part not in said
        assert holding(state, part) == []


@pytest.mark.parametrize("forms", ["secret_forms_dev", "secret_forms_heldout"])
def test_at_most_a_tenth_of_everyday_secrets_get_through(forms):
    missed, tried = redaction.let_through(inner.redact, forms)
    assert len(missed) / tried <= 0.1


def test_at_most_one_ordinary_line_in_a_hundred_is_changed():
    lines = list(redaction.ordinary_lines())
    assert len(lines) > 1000
    assert sum(inner.redact(line) != line for line in lines) / len(lines) <= 0.01


@pytest.mark.parametrize("frame", ["-{}", '"{}\\n" +', "    {}"], ids=["diff", "source", "yaml"])
def test_a_private_key_goes_whole_however_its_lines_are_framed(kept, frame):
    lines = [
        f"{DASHES}BEGIN EC PRIVATE KEY{DASHES}",
        SECRETS["pem"],
        "ab1/Zq==",
        f"{DASHES}END EC PRIVATE KEY{DASHES}",
    ]
    assert kept("Key:\n" + "\n".join(map(frame.format, lines))) == "Key:\n" + frame.format(
        "[redacted]"
    )


def test_a_task_reaches_its_worker_as_written_but_for_a_certain_secret_of_which_the_caller_is_told(
    acm, standin
):
    worker = standin("codex")
    task = "\n".join([*ORDINARY, "Seed the test user with the password Summer2024!"])
    assert "problems" not in acm.json("delegate", "codex", task)
    assert task in worker.runs[0].stdin
    assert "[redacted] in place of a secret" in acm("delegate", "codex", f"Use {TOKEN}")
    assert "Use [redacted]" in worker.runs[1].stdin


def test_what_weaker_rules_let_into_the_store_is_not_shown_shared_or_backed_up(
    acm, project, state, standin, tmp_path
):
    secret = SECRETS["yaml"]
    worker = standin("codex")
    note = acm.json("note", "the landmark", "--tier", "long")["id"]
    record = acm.json("record", "note", "the landmark", "Done")["id"]
    job = acm.json("delegate", "codex", "the landmark")["jobs"][0]["id"]
    for table, column in (
        ("notes", "text"),
        ("records", "summary"),
        ("jobs", "summary"),
        ("threads", "name"),
    ):
        sql(state, f"UPDATE {table} SET {column} = ?", f"landmark: mysql -p{secret}")
    start = json.dumps({"session_id": "new", "cwd": str(project), "source": "startup"})
    shown = [
        acm(*words.split())
        for words in ("notes", "context", "log", "status", "search landmark", "share")
    ]
    shown += [acm("read", one) for one in (note, record, job)]
    shown += [
        acm("hook", "start", "--harness", "claude", stdin=start),
        acm("delegate", "codex", "the landmark"),
    ]
    assert secret not in "".join(
        [*shown, worker.runs[1].stdin, (project / ".context/CONTEXT.md").read_text()]
    )
    assert len(acm.json("notes")["notes"]) == 1
    backup = acm.json("backup", "--to", tmp_path / "backup")["path"]
    assert holding(tmp_path, secret) == []
    acm("restore", backup)
    assert acm.json("read", note)["text"] == "landmark: mysql -p[redacted]"


@pytest.mark.parametrize(
    ("form", "secret"),
    [
        ("mysql -uroot -p{} shop", "tigerlily"),
        ("CREATE USER app WITH PASSWORD '{}';", "bluewhale"),
        ("DB_PASS={}", "tiger-lily-moon"),
        ("DB_PASSWORD_PROD={}", "redpanda"),
        ('SMTP_PASSWORD="{}"', "abcd efgh ijkl mnop"),
        ("DB_PASSWORD={}", "MySecret_pw!9x"),
        ("API_KEY={}", "prod_" + SECRETS["gitlab"]),
        ("postgres://app:{}@db/app", "p/9fKx@2vQz"),
        ("the password is {}", "Green4!Otter8"),
        ("the password is {} for now", "qT7w&Lm42xRb"),
        ("the API key is {}", "aB3dE9fG7Kq2&hJ2kL7mN"),
        ("https://example.com/?token={}&page=2", "aB3dE9fG7Kq2"),
        ("https://example.com/?token={}&raw", "4c1e9a07d3b85f62e0a94d7c13f8b256"),
    ],
)
def test_a_password_that_does_not_look_like_one_goes_where_only_a_password_can_stand(form, secret):
    assert inner.redact(form.format(secret)) == form.format("[redacted]")


@pytest.mark.parametrize("sign", ["=", " := ", " => ", ": ", "："])
def test_a_plain_word_goes_whichever_sign_assigns_it_to_a_password(sign):
    assert inner.redact(f'password{sign}"hunter"') == f'password{sign}"[redacted]"'
