"""Finding and starting the programs that we are compared with."""

import os
import re
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress

from ..support.programs import free_port
from .lean import Caller, connect, http_request
from .processes import PATIENCE, open_process, open_scratch

PROGRAMS = {"etcd": "etcd", "nats": "nats-server", "haproxy": "haproxy", "vllm": "vllm-router"}
NAMES = [*PROGRAMS, "ray"]


def find(name, ray_python):
    """A peer's program, or None. For Ray it is an interpreter that has it."""
    if name != "ray":
        return shutil.which(PROGRAMS[name], path=os.environ["PATH"] + ":/usr/sbin:/usr/local/sbin")
    if not (python := shutil.which(ray_python)):
        return None
    # Without importing it: that is only ever done in isolation.
    check = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('ray'))"
    return None if subprocess.run([python, "-c", check]).returncode else os.path.abspath(python)


def version_of(*command):
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return re.search(r"\d+\.\d+\.\d+", output)[0]


def wait_until_up(process, check):
    deadline = time.monotonic() + PATIENCE
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):
            return check()
        time.sleep(0.02)
    raise RuntimeError(f"{process.args[0]} did not start")


@contextmanager
def open_etcd(run):
    """One member with etcd's defaults. Yields its process id and its port."""
    run.versions["etcd"] = version_of(run.peers["etcd"], "--version")
    port = peer_port = free_port()
    while peer_port == port:
        peer_port = free_port()
    url, peer_url = f"http://127.0.0.1:{port}", f"http://127.0.0.1:{peer_port}"

    def read():
        with Caller(port) as caller:
            caller.call(http_request("POST", "/v3/kv/range", b'{"key": "AA=="}'))

    with (
        open_scratch() as folder,
        open_process(
            run.peers["etcd"],
            f"--data-dir={folder}",
            f"--listen-client-urls={url}",
            f"--advertise-client-urls={url}",
            f"--listen-peer-urls={peer_url}",
            f"--initial-advertise-peer-urls={peer_url}",
            f"--initial-cluster=default={peer_url}",
        ) as process,
    ):
        wait_until_up(process, read)
        yield process.pid, port


@contextmanager
def open_nats(run):
    """Core NATS, without JetStream. Yields its process id and its port."""
    run.versions["NATS"] = version_of(run.peers["nats"], "--version")
    port = free_port()
    with open_process(run.peers["nats"], "--addr", "127.0.0.1", "--port", port) as process:
        wait_until_up(process, lambda: connect(port).close())
        yield process.pid, port


HAPROXY = """\
global
    maxconn 4000
defaults
    mode http
    timeout connect 5s
    timeout client 60s
    timeout server 60s
    timeout queue 60s
listen echo
    bind 127.0.0.1:{port} {tls}
    balance leastconn
    http-reuse always
    option abortonclose
"""


@contextmanager
def open_haproxy(run, records, settings=()):
    """HAProxy before the replicas of these records, with their capacities. Yields its URL.

    ``settings`` are further lines of its ``listen`` section.
    """
    run.versions["HAProxy"] = version_of(run.peers["haproxy"], "-v")
    with start_haproxy(run.peers["haproxy"], records, settings) as (_, port):
        yield f"http://127.0.0.1:{port}"


@contextmanager
def start_haproxy(program, records, settings=(), certificate=None):
    """Yields its process id and its port."""
    config = HAPROXY.format(
        port=(port := free_port()), tls=f"ssl crt {certificate}" * bool(certificate)
    )
    config += "".join(f"    {line}\n" for line in settings)
    for number, record in enumerate(records):
        address = record["address"].removeprefix("http://")
        config += f"    server r{number} {address} maxconn {record['max_ongoing_requests']}\n"
    with open_scratch() as folder:
        (folder / "haproxy.cfg").write_text(config)
        with open_process(program, "-db", "-f", folder / "haproxy.cfg") as process:
            wait_until_up(process, lambda: connect(port).close())
            yield process.pid, port
