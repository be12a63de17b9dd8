"""Runs acm's commands in forks of a Python that has already loaded it.

Starting Python and acm is two thirds of a short command's time. A fork is a process like any
other, with its own environment, working folder and streams. Where a fork would start acm in the
background, as for a job's supervisor, that is a fork too. A fork whose command or hook has ended
empties acm's caches and waits for another, since forking is half of what is left. A server's fork
never does: its test has the pid, and may have set limits on it. `--cold` does without all this.
"""

import contextlib
import ctypes
import functools
import gc
import importlib
import json
import marshal
import os
import selectors
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time

LAZY_IMPORTS = """
    argparse ctypes difflib hashlib locale mmap queue shlex sqlite3 struct textwrap threading
    unicodedata urllib.parse uuid
"""
AGENTS = ("codex", "claude", "cursor", "opencode", "gemini", "copilot")
WARM_CHAT = "warm"
WARM_UP = (
    ["note", "The key is in README.md", "--tier", "long"],
    ["note", "The key is never in 京都", "--tier", "long"],
    ["share"],
    ["context", "--hold", "README.md"],
    ["search", "the key"],
    ["chats"],
    ["resume", WARM_CHAT],
    ["setup", *AGENTS],
    ["setup", "--remove"],
)
READ_AT_START = ("LANG", "LC_ALL", "LC_CTYPE")  # a fork cannot change what Python made of these
IN_BACKGROUND = ["/bin/sh", "-c", '"$@" &', "sh"]  # what acm puts before a command to detach it
CALL_COLDLY = subprocess.call
RUN_COLDLY = subprocess.run
EXIT_COLDLY = os._exit
WAITING = b"+"  # marks the exit code of a fork that waits for another command
LINE_ROOM = " " * 4000  # an argument that a fork can overwrite with another command line
STANDARD_STREAMS = 3
MESSAGE_BYTES = 20  # room for a pid or an exit code
# A request comes with the channel, its own file and the streams; for a new fork, also its `news`.
REQUEST_DESCRIPTORS = 2 + STANDARD_STREAMS
FORK_DESCRIPTORS = 1 + REQUEST_DESCRIPTORS
LAUNCHING_WORDS = 4  # Python, -I, -S and acm's launcher
# In /proc/PID/stat, after the name: the addresses at which the command line starts and ends.
LINE_START_FIELD = 45
LINE_END_FIELD = 46


def configures_python(env):
    """Return whether an environment has a variable that Python reads as it starts."""
    return any(name.startswith("PYTHON") for name in env)


@functools.cache
def compiled(script):
    """Return a script's code."""
    return compile(script.read_bytes(), script, "exec")


class Launcher:
    """The warm process, as a test sees it.

    It warms up in the project. The home of `env` must hold a chat with the id WARM_CHAT.
    """

    def __init__(self, script, project, env):
        self.script = script
        self.locale = [os.environ.get(name) for name in READ_AT_START]
        self.waiting = []  # forks
        self.channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            arguments = [script, str(theirs.fileno()), LINE_ROOM]
            command = [sys.executable, "-I", "-S", "-B", __file__, *arguments]
            self.process = subprocess.Popen(
                command, cwd=project, env=env, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()]
            )
        with self.process.stdin:  # compiling there would leave memory that every fork copies
            marshal.dump(compiled(script), self.process.stdin)

    def close(self):
        """End the waiting forks and the warm process."""
        for fork in self.waiting:
            fork.news.close()
        self.channel.shutdown(socket.SHUT_RDWR)  # a fork may still have it open
        self.channel.close()
        self.process.wait()

    def suits(self, script, env):
        """Return whether a fork would act as a new Python does, on this script and environment."""
        has_same_locale = [env.get(name) for name in READ_AT_START] == self.locale
        return script == self.script and has_same_locale and not configures_python(env)

    def run(self, arguments, cwd, env, data, timeout, prelude):
        """Return the CompletedProcess of a command that is given `data` as its input.

        It runs the Python in `prelude` first, and then needs a fork of its own.
        """
        with contextlib.ExitStack() as stack:
            stdin = stack.enter_context(tempfile.TemporaryFile())
            stdout = stack.enter_context(tempfile.TemporaryFile())
            stderr = stack.enter_context(tempfile.TemporaryFile())
            stdin.write(data)
            stdin.seek(0)
            streams = [stdin, stdout, stderr]
            request = Request(arguments, cwd, env, streams, prelude, may_wait=not prelude)
            fork = self.take_waiting(request) or request.fork(self.channel)
            code = fork.wait(timeout)
            if fork.is_waiting:
                self.waiting.append(fork)
            stdout.seek(0)
            stderr.seek(0)
            return subprocess.CompletedProcess(arguments, code, stdout.read(), stderr.read())

    def take_waiting(self, request):
        """Return a fork that was waiting and has been given a request, or None."""
        if request.may_wait:
            with contextlib.suppress(IndexError):
                fork = self.waiting.pop()
                request.send(fork.news, self.channel)
                return Fork(request.arguments, fork.news, fork.pid)
        return None

    def start(self, arguments, cwd, env, stderr, prelude):
        """Return a running Fork that has the pipes `stdin` and `stdout`."""
        their_input, our_input = pipe()
        our_output, their_output = pipe()
        with their_input, their_output:
            fork = self.start_on([their_input, their_output, stderr], arguments, cwd, env, prelude)
        fork.stdin = our_input
        fork.stdout = our_output
        return fork

    def start_on(self, streams, arguments, cwd, env, prelude):
        """Return a running Fork whose standard streams are these three open files."""
        return Request(arguments, cwd, env, streams, prelude).fork(self.channel)


class Fork:
    """As much of a Popen as tests use. Its exit code comes through the socket `news`."""

    def __init__(self, arguments, news, pid):
        self.args = arguments
        self.news = news
        self.pid = pid
        self.returncode = None
        self.is_waiting = False

    def poll(self, timeout=0):
        """Return the exit code, or None if it has not come within `timeout` seconds."""
        if self.returncode is None and readable([self.news], timeout):
            message = self.news.recv(MESSAGE_BYTES)
            self.returncode = int(message)
            self.is_waiting = message.startswith(WAITING)
            if not self.is_waiting:
                self.news.close()
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            if self.poll() is None:
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def terminate(self):
        self.send_signal(signal.SIGTERM)


class Request:
    """A command to run, with its surroundings. `streams` holds its three standard files."""

    def __init__(self, arguments, cwd, env, streams, prelude="", detached_as="", may_wait=False):
        """`detached_as` is the command line of one that is to detach itself."""
        self.arguments = arguments
        self.streams = streams
        self.may_wait = may_wait
        self.wishes = [arguments, str(cwd), env, current_umask(), prelude, detached_as, may_wait]

    def send(self, receiver, *sockets):
        """Send the descriptors of these sockets, a file that describes it, and its streams."""
        with tempfile.TemporaryFile() as request:
            request.write(json.dumps(self.wishes).encode())
            request.seek(0)
            descriptors = [file.fileno() for file in (*sockets, request, *self.streams)]
            socket.send_fds(receiver, [b"run"], descriptors)

    def fork(self, channel):
        """Return a new Fork that runs it."""
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self.send(channel, theirs, channel)
        return Fork(self.arguments, ours, pid=int(ours.recv(MESSAGE_BYTES)))


def readable(files, timeout=None):
    """Return those of the files that can be read. select() takes no descriptor above 1,023."""
    with selectors.PollSelector() as selector:
        for file in files:
            selector.register(file, selectors.EVENT_READ)
        return [key.fileobj for key, _ in selector.select(timeout)]


def pipe():
    """Return a new pipe's ends as binary files: the one to read, and the one to write."""
    reading, writing = os.pipe()
    return open(reading, "rb"), open(writing, "wb")


def current_umask():
    """Return the umask. `os.umask` would have to change it in order to tell."""
    with open("/proc/self/status") as status:
        digits = status.read().partition("Umask:")[2].split()[0]
    return int(digits, base=8)


# The warm process itself


def loaded(code, script):
    """Return a fresh copy of acm's names."""
    names = {"__name__": "acm", "__file__": script}
    exec(code, names)
    return names


def warm_up(code, script):
    """Fill the cache of regular expressions, with a copy of acm that is then dropped."""
    for name in LAZY_IMPORTS.split():
        importlib.import_module(name)
    main = loaded(code, script)["main"]
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        for command in WARM_UP:
            assert main(command) == 0, command
    gc.collect()  # closes its databases
    tempfile.tempdir = None


def receive_descriptors(sender, count):
    """Wait for a request and return its descriptors, or none once the socket is closed."""
    _, descriptors, _, _ = socket.recv_fds(sender, MESSAGE_BYTES, count)
    return descriptors


def serve(channel):
    """Fork for each request. Return, in a fork, its socket and its descriptors; else None."""
    forks = {}  # the pid and the socket of each, by a descriptor that shows its end
    while True:
        ready = readable([channel, *forks])[0]
        if ready is not channel:
            report_end(*forks.pop(ready))
            os.close(ready)
            continue
        descriptors = receive_descriptors(channel, FORK_DESCRIPTORS)
        if not descriptors:
            return None
        news = socket.socket(fileno=descriptors.pop(0))
        pid = os.fork()
        if not pid:
            news.set_inheritable(False)
            news.send(b"%d" % os.getpid())
            for ending, (_, others) in forks.items():
                os.close(ending)
                others.close()
            return news, descriptors
        for descriptor in descriptors:
            os.close(descriptor)
        forks[descriptor_of(pid)] = (pid, news)


def descriptor_of(pid):
    """Return what `os.pidfd_open` would. conda-forge's Pythons are built without that."""
    pidfd_open = 434  # on every architecture
    descriptor = ctypes.CDLL(None).syscall(pidfd_open, pid, 0)
    assert descriptor >= 0
    return descriptor


def report_end(pid, news):
    """Reap a fork that has ended, and send its exit code to the test."""
    _, status = os.waitpid(pid, 0)
    code = os.waitstatus_to_exitcode(status)
    with news, contextlib.suppress(BrokenPipeError):
        news.send(b"%d" % code)


def show_as(line):
    """Replace this process's command line in /proc, from which a worker learns whose it is."""
    with open("/proc/self/stat", "rb") as file:
        fields = file.read().rpartition(b")")[2].split()
    start = int(fields[LINE_START_FIELD])
    end = int(fields[LINE_END_FIELD])
    text = os.fsencode(line) + b"\0"
    assert len(text) < end - start, line
    with open("/proc/self/mem", "wb") as memory:
        memory.seek(start)
        memory.write(text.ljust(end - start))  # without a last NUL, Linux stops at the first


def detach(line):
    """Go on in a process that has this command line, a session of its own and no parent."""
    show_as(line)
    os.setsid()
    if os.fork():
        os._exit(0)


def call_warmly(channel, command, **options):
    """Return what `subprocess.call` would, but start a detached acm as a fork."""
    program = command[len(IN_BACKGROUND) :]
    if command != IN_BACKGROUND + program or program[1:3] != ["-I", "-S"]:
        return CALL_COLDLY(command, **options)
    arguments = program[LAUNCHING_WORDS:]
    env = options["env"] or dict(os.environ)
    with open(os.devnull, "r+b", buffering=0) as nowhere:
        streams = [nowhere] * STANDARD_STREAMS
        line = " ".join(program)
        fork = Request(arguments, options["cwd"], env, streams, detached_as=line).fork(channel)
    return fork.wait()


def run_warmly(command, **options):
    """Return what `subprocess.run` would, but try setup's check of this very Python in place."""
    is_check = command[1:-1] == ["-I", "-S", "-c"] and "sys.version_info" in command[-1]
    if not is_check or not os.path.samefile(command[0], "/proc/self/exe"):
        return RUN_COLDLY(command, **options)
    exec(command[-1], {})
    return subprocess.CompletedProcess(command, 0, b"", b"")


class HookExited(BaseException):
    """A hook has called `os._exit`, in a fork that is to wait for another command."""

    def __init__(self, status):
        self.status = status


def exit_warmly(status):
    raise HookExited(status)


def become(channel, request, *streams):
    """Take on the surroundings that a request names. Return its arguments, and if it may wait."""
    with open(request, "rb") as file:
        arguments, cwd, env, umask, prelude, detached_as, may_wait = json.load(file)
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    sys.stderr = open(2, "w", buffering=1, closefd=False)  # noqa: SIM115
    os.chdir(cwd)
    os.umask(umask)
    os.environ.clear()
    os.environ.update(env)
    time.tzset()
    sys.executable = shutil.which("python3")
    if detached_as:
        detach(detached_as)
    if prelude:  # a fork of the launcher would not inherit what this does to the process
        os.close(channel)
        exec(prelude, {})
    else:
        channel = socket.socket(fileno=channel)
        subprocess.call = functools.partial(call_warmly, channel)
        subprocess.run = run_warmly
        os._exit = exit_warmly if may_wait and "hook" in arguments else EXIT_COLDLY
    return arguments, may_wait


def cache_clearers(names):
    """Return a function for each of the caches among acm's names, which empties it."""
    classes = [one for one in names.values() if getattr(one, "__module__", "") == "acm"]
    values = list(names.values())
    for owner in classes:
        if isinstance(owner, type):
            values += [getattr(owner, name) for name in vars(owner)]
    clearers = [value.cache_clear for value in values if hasattr(value, "cache_clear")]
    return clearers + [value.clear for value in values if isinstance(value, dict) and not value]


def run_commands(main, clearers, news, descriptors):
    """Run a command, and any that follow while this fork may wait for them. Then exit."""
    while descriptors:
        arguments, may_wait = become(*descriptors)
        try:
            status = main(arguments)
        except HookExited as exited:
            status = exited.status
        sys.stderr.flush()
        gc.collect()  # closes its databases, which is all of Python's slow exit that shows
        if not may_wait:
            EXIT_COLDLY(status)
        for clear in clearers:
            clear()
        tempfile.tempdir = None
        os.chdir(os.sep)  # or it would be ended with the test's own processes
        news.send(WAITING + b"%d" % status)
        descriptors = receive_descriptors(news, REQUEST_DESCRIPTORS)
    EXIT_COLDLY(0)


def launch(script, descriptor, _room):
    """Act as the warm process: load the code on stdin, and serve the socket `descriptor`."""
    code = marshal.loads(sys.stdin.buffer.read())
    warm_up(code, script)
    names = loaded(code, script)
    clearers = cache_clearers(names)
    gc.freeze()
    with socket.socket(fileno=int(descriptor)) as channel:
        forked = serve(channel)
    if forked:
        run_commands(names["main"], clearers, *forked)


if __name__ == "__main__":
    launch(*sys.argv[1:])
