"""The servers that the lean client drives, each behind the same few fields."""

import ssl
import time
from contextlib import contextmanager

import attrs
import trustme

from . import dialects, peers
from .processes import PATIENCE, Worker, is_asleep, open_scratch, open_worker

STREAM, TLS, POLL, SQLITE = "ours, streaming", "ours, TLS", "ours, long polls", "ours on SQLite"
FLOOR, ETCD, NATS = "floor", "etcd", "NATS"


@attrs.frozen
class Subject:
    pid: int
    port: int
    dialect: dialects.Dialect
    #: The context with which to connect, if it serves TLS.
    tls: ssl.SSLContext | None = None
    worker: Worker | None = None

    def wait_for_listeners(self, count):
        """Wait until the server has so many listeners, and nothing left to do.

        The count alone can be that of polls which have been answered, and not yet cleaned up.
        """
        deadline = time.monotonic() + PATIENCE
        while (found := self.worker.ask()["listeners"]) != count or not is_asleep(self.pid):
            if time.monotonic() > deadline:
                raise TimeoutError(f"the server is busy, or has {found} listeners of {count}")


def prepare_tls(certificate):
    """Write a server's key and certificate, and return a context that trusts them."""
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(certificate)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    authority.configure_trust(context)
    return context


@contextmanager
def open_subject(run, subject, durable=False, **settings):
    """Start a new server. ``durable`` puts ours on SQLite."""
    if subject == ETCD:
        with peers.open_etcd(run) as (pid, port):
            yield Subject(pid, port, dialects.Etcd())
    elif subject == NATS:
        with peers.open_nats(run) as (pid, port):
            yield Subject(pid, port, dialects.Nats())
    elif subject == FLOOR:
        with open_worker("floor_server", **settings) as worker:
            yield Subject(worker.pid, worker.ready["port"], dialects.Floor())
    else:
        with open_scratch() as folder:
            tls = None
            if subject == TLS:
                settings["certificate"] = str(folder / "server.pem")
                tls = prepare_tls(settings["certificate"])
            if durable or subject == SQLITE:
                settings["path"] = str(folder / "state.db")
            dialect = dialects.LongPoll() if subject == POLL else dialects.Stream()
            with open_worker("server", **settings) as worker:
                yield Subject(worker.pid, worker.ready["port"], dialect, tls, worker)
