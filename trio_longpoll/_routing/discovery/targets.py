"""The targets of ``discover``: how they are written, and what each has been found to name."""

import logging
import socket
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn, Self

import attrs
import trio

from ..._http.messages.credentials import hide_password
from ..._http.messages.endpoint import Endpoint
from ..replica import Replica
from .naming import SERVER_NAME

logger = logging.getLogger("trio_longpoll.discover")

#: How long a look-up may take before it counts as failed.
LOOK_UP_SECONDS = 5.0


@attrs.frozen
class Target:
    """``[KIND+]SCHEME://HOST:PORT[/PATH]``, where the kind says what the host stands for."""

    text: str
    #: "dns", "k8s", or empty for a fixed address.
    kind: str
    endpoint: Endpoint
    is_grpc: bool

    @classmethod
    def parse(cls, text: str) -> Self:
        if not isinstance(text, str):
            raise TypeError(f"each target must be a string, not {type(text).__name__}")
        scheme, slashes, rest = text.partition("://")
        kind, _, scheme = scheme.lower().rpartition("+")
        shown = hide_password(text)
        if slashes and (kind not in ("", "dns", "k8s") or scheme not in ("http", "https", "grpc")):
            raise ValueError(
                f"target {shown!r} must start with http://, https:// or grpc://, "
                "alone or after dns+ or k8s+"
            )
        is_grpc = scheme == "grpc"
        endpoint = Endpoint.parse(f"{'http' if is_grpc else scheme}://{rest}" if slashes else text)
        if is_grpc and not rest.endswith(f":{endpoint.port}"):
            raise ValueError(f"target {shown!r} must end with a port, as in grpc://10.0.0.5:50051")
        if kind == "k8s" and endpoint.host.count(".") > 1:
            raise ValueError(f"target {shown!r} must name SERVICE or SERVICE.NAMESPACE")
        return cls(text, kind, endpoint, is_grpc)


@attrs.define(eq=False)
class Findings:
    """The replicas that one target names, as last read, and why it cannot be read if it cannot."""

    target: Target
    #: The ``max_ongoing_requests`` of a replica that states none.
    _capacity: int
    #: Called with the ids that have changed, and with none when ``trouble`` has.
    _on_change: Callable[[Iterable[str]], None]
    replicas: dict[str, Replica] = attrs.field(factory=dict, init=False)
    trouble: str | None = attrs.field(default=None, init=False)
    #: Set once the target has been read, or has failed to be.
    tried: trio.Event = attrs.field(factory=trio.Event, init=False)

    def replica_at(self, host: str, port: int, id: str = "", **fields: Any) -> Replica:
        """The replica at one of the addresses that the target names. That is its default id."""
        found = attrs.evolve(self.target.endpoint, host=host, port=port)
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        id = id or found.authority + found.prefix
        fields.setdefault("max_ongoing_requests", self._capacity)
        return Replica(id, address if self.target.is_grpc else str(found), **fields)

    def replace(self, replicas: Iterable[Replica]) -> None:
        """The whole target has been read."""
        self.update(dict.fromkeys(self.replicas) | {each.id: each for each in replicas})
        if self.trouble is not None:
            logger.info("%s can be read again", self.target.text)
        self.trouble = None
        self.tried.set()

    def update(self, replicas: Mapping[str, Replica | None]) -> None:
        """Some replicas may have changed. None stands for one that has gone."""
        changed = [id for id, replica in replicas.items() if self.replicas.get(id) != replica]
        for id in changed:
            if (replica := replicas[id]) is None:
                del self.replicas[id]
            else:
                self.replicas[id] = replica
        self._on_change(changed)

    def fail(self, why: str) -> None:
        trouble = f"cannot read {self.target.text} ({why}); replicas kept: {len(self.replicas)}"
        if trouble != self.trouble:
            logger.warning("%s", trouble)
            self.trouble = trouble
            self._on_change(())
        self.tried.set()


async def follow_name(findings: Findings, interval: float) -> NoReturn:
    """Find a replica at each address of a name in DNS."""
    name = findings.target.endpoint
    while True:
        try:
            with trio.fail_after(LOOK_UP_SECONDS):
                found = await trio.socket.getaddrinfo(name.host, name.port, type=socket.SOCK_STREAM)
            if not found:
                raise OSError("it has no address")
        except (OSError, trio.TooSlowError) as error:
            findings.fail(str(error) or "no answer")
        else:
            findings.replace(
                findings.replica_at(str(each[4][0]), name.port, metadata={SERVER_NAME: name.host})
                for each in found
            )
        await trio.sleep(interval)
