"""A pytest plugin that shares the tests among several processes: `--workers N`.

After collection the run forks. Each worker takes the next test that is free, and sends its reports
back, so the summary, the exit code and options such as -x and --durations are pytest's own.
"""

import gc
import multiprocessing
from multiprocessing.connection import wait

import pytest


def pytest_addoption(parser):
    parser.addoption("--workers", type=int, default=1, help="how many processes run the tests")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collect without searching for garbage, and exempt what was collected from later searches."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    """Run the tests in workers. Return None to leave them to pytest's own loop."""
    options = session.config.option
    count = min(options.workers, len(session.items))
    if count < 2 or session.testsfailed or options.collectonly or options.usepdb:
        return None
    session.config._tmp_path_factory.getbasetemp()  # one for all, or each would clear the others'
    forking = multiprocessing.get_context("fork")
    taken = forking.Value("i", 0)
    workers = {}
    for _ in range(count):
        receiver, sender = forking.Pipe(duplex=False)
        workers[receiver] = forking.Process(target=work, args=(session, taken, sender))
        workers[receiver].start()
        sender.close()
    try:
        show_reports(session, list(workers), taken)
    finally:
        taken.value = len(session.items)
        for receiver, worker in workers.items():
            receiver.close()
            worker.join()
    if session.shouldfail:
        raise session.Failed(session.shouldfail)
    if any(worker.exitcode for worker in workers.values()):
        raise session.Failed("a worker died, and its test has no result")
    return True


def show_reports(session, receivers, taken):
    """Pass the workers' reports to pytest until all workers have ended."""
    hook = session.config.hook
    while receivers:
        for receiver in wait(receivers):
            try:
                data = receiver.recv()
            except EOFError:
                receivers.remove(receiver)
                continue
            report = hook.pytest_report_from_serializable(config=session.config, data=data)
            hook.pytest_runtest_logreport(report=report)
        if session.shouldfail:
            taken.value = len(session.items)


class Forwarder:
    """Stands in a worker for the terminal, and sends it each report."""

    def __init__(self, config, sender):
        self.config = config
        self.sender = sender

    def pytest_runtest_logreport(self, report):
        hook = self.config.hook
        self.sender.send(hook.pytest_report_to_serializable(config=self.config, report=report))


def work(session, taken, sender):
    """Run tests until none is left."""

    def take():
        """Return the next test that no worker has taken, or None."""
        with taken.get_lock():
            number = taken.value
            taken.value += 1
        return session.items[number] if number < len(session.items) else None

    plugins = session.config.pluginmanager
    plugins.unregister(name="terminalreporter")
    plugins.register(Forwarder(session.config, sender))
    capture = plugins.get_plugin("capturemanager")
    capture._global_capturing = None  # its files are the parent's
    capture.start_global_capturing()
    capture.suspend_global_capture()
    item = take()
    while item:
        following = take()  # pytest keeps the fixtures that the next test shares
        session.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
        item = following
