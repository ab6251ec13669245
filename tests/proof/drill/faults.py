"""Choosing the faults from a seed, and doing them."""

import os
import signal
from contextlib import contextmanager

import attrs
import trio

from tests.support.programs import free_port

REPLICAS = "uvicorn", "native"
LONGEST_PAUSE = 14


def kind_of(name):
    return name.partition("-")[0]


def is_long_lived(name):
    """One program of each kind is only paused once the warm-up is over, so that leaks add up."""
    return name.endswith("-0")


@attrs.define
class Fault:
    name: str
    action: str
    #: How long the program stays down or paused. The longest outlast a lease.
    seconds: float
    delay: float
    #: Under ``register``, whether the signal goes to the server rather than to ``register``.
    hits_server: bool
    #: Whether a replica comes back on another port.
    moves: bool
    began: float = float("inf")
    ended: float = float("inf")

    def __str__(self):
        spared = kind_of(self.name) == "uvicorn" and not self.hits_server
        return f"{self.action} {self.name}{' (register)' * spared} for {self.seconds:.1f} s"

    def may_break(self, call):
        """Whether a call that cannot be repeated may fail because of this."""
        if self.action == "flood":
            # A replica's own queue can outgrow this limit before the router has learned of it.
            # A call that names no model may go to a flooded replica too.
            return call.model in (self.name, "") and "attempt_timeout" in call.error
        if self.name == call.model:
            return True
        if call.path == "/minute":  # It outlasts even the wait of a process that stops cleanly.
            return self.name in (call.gateway, call.replica)
        if kind_of(self.name) in REPLICAS:
            abrupt = self.action != "restart"
            return abrupt and (self.hits_server or kind_of(self.name) == "native")
        return kind_of(self.name) == "gateway"


def choose_round(random, names, *, warming_up, at_once=2):
    """Overlapping faults. Two etcd members, a server, a gateway and four replicas stay well."""
    faults = []
    for _ in range(random.choice([at_once - 1, at_once, at_once]) or 1):
        taken = {fault.name for fault in faults}
        weakened = {kind_of(name) for name in taken}
        if sum(kind_of(name) in REPLICAS for name in taken) < 2:
            weakened -= set(REPLICAS)
        else:
            weakened |= set(REPLICAS)
        name = random.choice([n for n in names if n not in taken and kind_of(n) not in weakened])
        spared = is_long_lived(name) and not warming_up
        action = "pause" if spared else random.choice(["kill", "kill", "pause", "restart"])
        seconds = random.choice([0.5, 3, 7, LONGEST_PAUSE] if action == "pause" else [0, 0, 2, 12])
        hits_server = action != "restart" and random.random() < 0.6
        moves = kind_of(name) in REPLICAS and random.random() < 0.5
        faults.append(Fault(name, action, seconds, random.uniform(0, 2), hits_server, moves))
    return faults


@contextmanager
def lasting(name, action, seconds, faults, say):
    """Note a trouble that is no process's: a model's outage, or a flood."""
    faults.append(fault := Fault(name, action, seconds, 0, False, False, trio.current_time()))
    say(fault)
    try:
        yield
    finally:
        fault.ended = trio.current_time()


async def inflict(fault, program, say):
    """Do the fault, and return when the program is ready again."""
    await trio.sleep(fault.delay)
    assert program.process.poll() is None, f"{program.name} ended by itself: see {program.log}"
    pid = program.pids[-1 if fault.hits_server else 0]
    say(fault)
    fault.began = trio.current_time()
    if fault.action == "pause":
        os.kill(pid, signal.SIGSTOP)
        await trio.sleep(fault.seconds)
        os.kill(pid, signal.SIGCONT)
    else:
        os.kill(pid, signal.SIGKILL if fault.action == "kill" else signal.SIGTERM)
        await program.wait()
        say(f"{program.name} has exited with {program.process.returncode}")
        await trio.sleep(fault.seconds)
        if fault.moves:
            program.port = free_port()
        await program.start()
        if kind_of(fault.name) == "gateway":
            await trio.sleep(3)  # Until it has reported calls, a pause would pass for idleness.
    fault.ended = trio.current_time()
    say(f"{program.name} is back")
