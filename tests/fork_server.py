"""Run Python command lines in forks of one server process, which imports torch only once."""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import speedups

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["fork_server_preload"])


class ForkedPython:
    """A started `python -m MODULE ...` or `python SCRIPT ...` process.

    It has the caller's current directory and environment, and draws figures if the caller does.
    Variables that take effect at import, such as PYTHONHASHSEED, need a real `subprocess`.
    """

    def __init__(self, *arguments):
        self.arguments = list(map(str, arguments))
        self._log_directory = tempfile.TemporaryDirectory()
        self._logs = [Path(self._log_directory.name, name) for name in ("stdout", "stderr")]
        state = (Path.cwd(), dict(os.environ), speedups.are_figures_skipped())
        self.process = _CONTEXT.Process(target=_run_main, args=(self.arguments, self._logs, *state))
        self.process.start()

    def wait(self):
        """Return the `CompletedProcess`, with its output as text."""
        with self._log_directory:
            try:
                self.process.join()
            finally:
                self.process.kill()  # has an effect only if the test was interrupted
            output = [path.read_text("utf-8") for path in self._logs]
        return subprocess.CompletedProcess(self.arguments, self.process.exitcode, *output)


def run_python(*arguments):
    return ForkedPython(*arguments).wait()


def _run_main(arguments, logs, working_directory, environment, should_skip_figures):
    for descriptor, path in enumerate(logs, start=1):
        with path.open("ab") as log:
            os.dup2(log.fileno(), descriptor)
    os.chdir(working_directory)
    os.environ.clear()
    os.environ.update(environment)
    # A shell's background job ignores SIGINT, and its children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if should_skip_figures:
        speedups.skip_figures(setattr)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        sys.path.insert(0, str(working_directory))
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path.insert(0, str(Path(arguments[0]).absolute().parent))
        runpy.run_path(arguments[0], run_name="__main__")
