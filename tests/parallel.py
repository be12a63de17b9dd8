"""A pytest plugin that shares the tests among several processes: `--workers N`.

After collection the run forks. Each worker takes the next test that is free, and sends its reports
back, so the summary, the exit code and options such as -x and --durations are pytest's own.

With `--pin`, each worker and all that it starts keep to one core. The tests' processes mostly wait
for each other, and waking one on another core took a tenth of the run's time in a virtual machine.
"""

import gc
import multiprocessing
import os
from multiprocessing.connection import wait

import pytest


def pytest_addoption(parser):
    parser.addoption("--workers", type=int, default=1, help="how many processes run the tests")
    parser.addoption("--pin", action="store_true", help="keep each worker to one core (Linux)")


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
    for number in range(count):
        receiver, sender = forking.Pipe(duplex=False)
        workers[receiver] = forking.Process(target=work, args=(session, taken, sender, number))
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
        self._tw = config.get_terminal_writer()  # where pytest seeks it, to explain a comparison

    def pytest_runtest_logreport(self, report):
        hook = self.config.hook
        self.sender.send(hook.pytest_report_to_serializable(config=self.config, report=report))


def keep_to_one_core(worker_number):
    """Keep this process and those that it starts to one core. Workers get the cores in turn."""
    cores = sorted(os.sched_getaffinity(0))
    core = cores[worker_number % len(cores)]
    os.sched_setaffinity(0, [core])


def work(session, taken, sender, worker_number):
    """Run tests until none is left."""

    def take():
        """Return the next test that no worker has taken, or None."""
        with taken.get_lock():
            number = taken.value
            taken.value += 1
        return session.items[number] if number < len(session.items) else None

    if session.config.option.pin:
        keep_to_one_core(worker_number)
    plugins = session.config.pluginmanager
    forwarder = Forwarder(session.config, sender)
    plugins.unregister(name="terminalreporter")
    plugins.register(forwarder, name="terminalreporter")
    capture = plugins.get_plugin("capturemanager")
    capture._global_capturing = None  # its files are the parent's
    capture.start_global_capturing()
    capture.suspend_global_capture()
    item = take()
    while item:
        following = take()  # pytest keeps the fixtures that the next test shares
        session.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
        item = following
