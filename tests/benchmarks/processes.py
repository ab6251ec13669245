"""Child processes, and what they use."""

import json
import os
import resource
import select
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

#: Seconds after which whatever is awaited is taken never to come.
PATIENCE = 120


def allow_open_files(count):
    """Raise this process's limit, which its children inherit, as far as it goes."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < count + 200:
        raise RuntimeError(f"{count} connections need more open files than {hard}; see ulimit -Hn")
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def resident_bytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * resource.getpagesize()


def cpu_seconds(pid):
    """The processor time of all of a process's threads, which /proc gives only to 10 ms."""
    return time.clock_gettime(~pid << 3 | 2)  # The clock that Linux's clock_getcpuclockid names.


def is_asleep(pid):
    """Whether a process neither runs nor wants to, for a few milliseconds."""
    time.sleep(0.001)  # It may have just been asked something.
    before = cpu_seconds(pid)
    time.sleep(0.003)
    state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    return state == "S" and cpu_seconds(pid) == before


@contextmanager
def open_scratch():
    """A folder on the checkout's disk: the system's temporary one may be in memory."""
    (ROOT / "build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT / "build") as folder:
        yield Path(folder)


@contextmanager
def open_process(*command, **options):
    """Run a process for the length of the block. Its log is shown if the block fails."""
    command = [str(word) for word in command]
    with tempfile.TemporaryFile() as log:
        options = {"stdout": log, "stderr": log, "cwd": ROOT, "start_new_session": True, **options}
        with subprocess.Popen(command, **options) as process:
            try:
                yield process
            except Exception as error:
                log.seek(0)
                if text := log.read()[-3000:].decode(errors="replace"):
                    error.add_note(f"The log of {' '.join(command)} ends:\n{text}")
                raise
            finally:
                end_session(process.pid)


def end_session(leader):
    """Kill a child and all that it has started. Ray's workers leave its process group."""
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(ProcessLookupError):
            if os.getsid(pid) == leader:
                os.kill(pid, signal.SIGKILL)


class Worker:
    """One of ``programs`` in a process of its own, which reports in lines of JSON."""

    def __init__(self, process):
        self.pid = process.pid
        self._process = process
        #: Its first report, which it makes once it is ready.
        self.ready = self.read()

    def ask(self):
        self.write("")
        return self.read()

    def write(self, line):
        self._process.stdin.write(f"{line}\n".encode())

    def read(self):
        with select.epoll() as epoll:
            epoll.register(self._process.stdout, select.EPOLLIN)
            line = epoll.poll(PATIENCE) and self._process.stdout.readline()
        if not line:
            raise RuntimeError(f"{self._process.args} has ended or is silent")
        return json.loads(line)


class Runner(Worker):
    """A process that runs async functions of ``programs``. Arguments and results must be JSON."""

    def start(self, function, **arguments):
        """Start a function, whose result ``read`` then waits for."""
        self.write(json.dumps([function.__module__, function.__name__, arguments]))

    def run(self, function, **arguments):
        self.start(function, **arguments)
        return self.read()


@contextmanager
def open_worker(module, kind=Worker, **arguments):
    """Run a program on the checkout's package."""
    command = sys.executable, "-m", f"{__package__}.programs.{module}", json.dumps(arguments)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with open_process(*command, **pipes) as process:
        yield kind(process)


def open_runner():
    return open_worker("runner", Runner)
