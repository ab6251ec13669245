"""The replica table for those who route by themselves."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import final

import attrs
import trio

from ..replica import Replica, check_replica, check_service
from .table import Table


@final
@attrs.frozen
class ReplicaSetChange:
    """What :meth:`ReplicaSet.update` did. A replica with a new address is in both sets.

    Attributes:
        added: The ids of the replicas that came.
        removed: The ids of those that went.
    """

    added: frozenset[str]
    removed: frozenset[str]


@final
class ReplicaSet(Mapping[str, Replica]):
    """A service's replicas by id, and the calls in flight on each: a router's table, on its own.

    It is synchronous, and needs no source, transport or trio run.
    """

    def __init__(self, service: str) -> None:
        self._table = Table(check_service(service))

    def __repr__(self) -> str:
        return f"<trio_longpoll.ReplicaSet of {self.service!r}, {len(self)} replicas>"

    def __getitem__(self, replica_id: str) -> Replica:
        return self._table.members[replica_id].replica

    def __iter__(self) -> Iterator[str]:
        return iter(self._table.members)

    def __len__(self) -> int:
        return len(self._table.members)

    @property
    def service(self) -> str:
        """The service's name."""
        return self._table.service

    @property
    def in_flight(self) -> Mapping[str, int]:
        """The slots taken on each replica, by id, as they are now."""
        return {id: member.in_flight for id, member in self._table.members.items()}

    def update(self, replicas: Iterable[Replica] | None) -> ReplicaSetChange:
        """Make these the replicas; ``None`` keeps the set. Those that stay keep their counts.

        Raises:
            TypeError, ValueError: One is no :class:`Replica`, or an id repeats. Nothing changes.
        """
        if replicas is None:
            return ReplicaSetChange(frozenset(), frozenset())
        listed: dict[str, Replica] = {}
        for replica in map(check_replica, replicas):
            if listed.setdefault(replica.id, replica) != replica:
                raise ValueError(f"two replicas of {self.service!r} have the id {replica.id!r}")
        added, removed = self._table.apply(listed.values(), self.keys() - listed.keys(), 0)
        return ReplicaSetChange(frozenset(added), frozenset(removed))

    @contextmanager
    def reserve(self, replica_id: str) -> Iterator[Replica]:
        """Hold a slot on a replica for the length of a ``with`` block.

        Raises:
            KeyError: There is no such replica.
            trio.WouldBlock: It is full.
        """
        member = self._table.members[replica_id]
        if not member.available:
            raise trio.WouldBlock(f"replica {replica_id!r} of {self.service!r} is full")
        self._table.take(member)
        try:
            yield member.replica
        finally:
            self._table.release(member)
