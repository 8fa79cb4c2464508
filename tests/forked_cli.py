"""`rotinv` in a process of its own, forked from a server that has imported the libraries once."""

import multiprocessing
import os
import signal
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

CONTEXT = multiprocessing.get_context("forkserver")
PRELOADED_MODULES = ["lit_rotinv.commands.fit", "lit_rotinv.evaluation.figures", "mlflow.pyfunc"]
TIMEOUT_SECONDS = 300


def _run_main(arguments, environment, log_path, connection):
    from lit_rotinv.cli import main

    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    # Lightning's further processes inherit the pipe, which stays open while any of them lives.
    os.dup2(connection.fileno(), 0)
    with Path(log_path).open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    # A suite that was started in the background would pass on its ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Lightning starts those processes with this module and these arguments.
    sys.modules["__main__"].__spec__ = find_spec("lit_rotinv.__main__")
    sys.argv = ["rotinv", *arguments]
    sys.exit(main())


class ForkedCommand:
    """Starts `rotinv ARGUMENTS` in the working directory, as the leader of a process group."""

    def __init__(self, *arguments):
        CONTEXT.set_forkserver_preload(PRELOADED_MODULES)
        descriptor, self.log_path = tempfile.mkstemp(dir=os.environ["XDG_CACHE_HOME"])
        os.close(descriptor)
        self.connection, remote = CONTEXT.Pipe()
        options = (list(map(str, arguments)), dict(os.environ), self.log_path, remote)
        self.process = CONTEXT.Process(target=_run_main, args=options)
        self.process.start()
        remote.close()

    def wait(self, fails=False):
        """Wait for all the command's processes, check the exit status, and return the output."""
        has_ended = self.connection.poll(TIMEOUT_SECONDS)
        if not has_ended:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.join()
        output = Path(self.log_path).read_text()
        assert has_ended and bool(self.process.exitcode) == fails, output
        return output

    def signal_after_checkpoint(self, path, number):
        """Send the signal once the checkpoint at `path` is written anew. Return the exit status."""
        inode = path.stat().st_ino if path.exists() else None
        while self.process.is_alive() and (not path.exists() or path.stat().st_ino == inode):
            time.sleep(0.005)
        assert self.process.is_alive(), self.wait()
        # A terminal sends Ctrl-C to the whole group.
        (os.killpg if number == signal.SIGINT else os.kill)(self.process.pid, number)
        self.wait(fails=True)
        return self.process.exitcode
