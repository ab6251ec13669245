"""A program that runs a command, and sees to it that none of the command's processes is left.

    python reaper.py SOCKET_FD STOP_SIGNAL STOP_SECONDS COMMAND...

A parent that is killed with SIGKILL cannot stop its child, and a child may start processes of its
own that outlive it. So this program stands between the two. It stops the command when the parent
closes the socket, which the kernel does for a parent that dies. On Linux it also adopts every
orphan among the command's descendants, so that it can stop those that left the process group.

It writes lines to the socket: ``started PID`` or ``failed ERRNO``, and then ``exited CODE``.
Each byte that it reads there is the number of a signal for the command. It ends when no process is
left. It imports only the standard library, to stay small and start fast.
"""

import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress

assert sys.platform != "win32"

# From linux/prctl.h.
PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36


def prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def list_children() -> list[int]:
    """This process's children, adopted ones included. Empty where there is no /proc."""
    children = []
    for name in os.listdir("/proc") if os.path.isdir("/proc") else []:
        if name.isdigit():
            with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
                # The fields are the pid, the (name), the state and the parent's pid.
                if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                    children.append(int(name))
    return children


class Reaper:
    """Runs and stops the command. It alone waits for children, so no pid is reused unnoticed."""

    def __init__(self, parent: int) -> None:
        self._parent = parent
        self._wakeup, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        # Only the parent decides when to stop, so these signals get a handler that does nothing.
        # SIG_IGN would not do, since the command would inherit it.
        for name in ("SIGCHLD", "SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"):
            signal.signal(signal.Signals[name], lambda number, frame: None)
        prctl(PR_SET_CHILD_SUBREAPER, 1)

    def run(self, command: list[str], stop_signal: int, stop_seconds: float) -> None:
        try:
            self._command = subprocess.Popen(
                command,
                process_group=0,
                # In case this program is killed together with its parent.
                preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGKILL),
            )
        except OSError as error:
            self._tell(f"failed {error.errno}")
            return
        self._tell(f"started {self._command.pid}")
        while self._reap() and self._command.returncode is None:
            if self._sleep(None, self._parent) and not self._pass_signal_on():
                break
        self._stop(stop_signal, time.monotonic() + stop_seconds)
        self._kill()

    def _pass_signal_on(self) -> bool:
        """Send the command a signal that the parent asks for. Return False if that has gone."""
        with suppress(ConnectionError):
            for number in os.read(self._parent, 1):
                with suppress(PermissionError):
                    os.kill(self._command.pid, number)
                return True
        return False

    def _stop(self, stop_signal: int, deadline: float) -> None:
        """Ask the command to stop. It may want to stop its workers itself, so they come after."""
        asked: set[int] = set()
        while self._reap() and (left := deadline - time.monotonic()) > 0:
            running = self._command.returncode is None
            for pid in {self._command.pid} - asked if running else set(list_children()) - asked:
                asked.add(pid)
                with suppress(PermissionError):
                    os.kill(pid, stop_signal)
                    os.kill(pid, signal.SIGCONT)  # A stopped process handles no signal.
            self._sleep(min(left, 3600))

    def _kill(self) -> None:
        # Where orphans cannot be adopted, the process group is all that we know of them.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._command.pid, signal.SIGKILL)
        while self._reap():
            for pid in list_children():
                with suppress(PermissionError):
                    os.kill(pid, signal.SIGKILL)
            self._sleep(1)

    def _reap(self) -> bool:
        """Collect the children that have ended, and return whether any is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._command.pid:
                    self._command.returncode = os.waitstatus_to_exitcode(ended[1])
                    self._tell(f"exited {self._command.returncode}")
        except ChildProcessError:
            return False
        return True

    def _sleep(self, seconds: float | None, *watched: int) -> bool:
        """Wait for a signal, such as SIGCHLD. Return whether a watched file is readable."""
        ready, _, _ = select.select([self._wakeup, *watched], [], [], seconds)
        if self._wakeup in ready:
            os.read(self._wakeup, 4096)
        return any(each in ready for each in watched)

    def _tell(self, line: str) -> None:
        with suppress(OSError):  # The parent may be dead.
            os.write(self._parent, f"{line}\n".encode())


if __name__ == "__main__":
    Reaper(int(sys.argv[1])).run(sys.argv[4:], int(sys.argv[2]), float(sys.argv[3]))
