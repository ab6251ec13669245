"""Which models a service has, and so where a request that names one may go.

A replica whose record lists no models is asked for ``/v1/models``: when it comes, again after each
outage, since another engine may have taken its address, and every few seconds, so that adapters are
found. Until it has answered, it gets no request that names a model.
"""

import logging
import math
import random
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

import trio

from ..._core.tasks.backoff import Backoff
from ..._routing.replicas.member import Member
from ..._routing.replicas.pool import UNLISTED
from ..._routing.replicas.table import Table
from ..errors import GatewayError

logger = logging.getLogger("trio_longpoll.gateway")

#: Gives the status and the JSON of a replica's answer to a GET of a path under ``/v1/``. The status
#: is 503 if it cannot answer now.
Ask: TypeAlias = Callable[[Member, str], Awaitable[tuple[int, Any]]]
#: A model as ``/v1/models`` describes it, by its name.
Descriptions: TypeAlias = dict[str, dict[str, Any]]

#: Stands for the models of a replica that has not yet said which it has.
UNASKED = ("\0",)
#: How often a replica is asked again. A large fleet is asked less often, at most so many a second.
ASK_SECONDS, ASK_RATE = 5.0, 50
#: For how long a model that has lost its last replica is taken to be restarting.
RESTART_SECONDS = 600.0
KEPT_NAMES = 10_000


class Catalog:
    """Learns the replicas' models, and tells the router's table."""

    _nursery: trio.Nursery

    def __init__(self, table: Table, ask: Ask) -> None:
        self._table, self._ask = table, ask
        self._asking: dict[Member, tuple[trio.CancelScope, trio.Event]] = {}
        #: What each listed replica has said last. It is kept through an outage.
        self._described: dict[Member, Descriptions] = {}
        #: Each listed replica's models, if they are known; and when each model was last among them.
        self._models: dict[Member, frozenset[str] | None] = {}
        self._listed_at: dict[str, float] = {}
        self._described_at = -math.inf
        self._is_surveyed = self._has_unasked = self._differ = False
        #: The replicas' models, if all have said that they serve the same; and the other names that
        #: those have answered to.
        self._common: frozenset[str] = frozenset()
        self._stood_in_for: set[str] = set()

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        """Ask the replicas, until cancelled."""
        async with trio.open_nursery() as self._nursery:
            self._table.on_settle = self._settle
            try:
                for member in list(self._table.members.values()):
                    self._table.settle(member)
                task_status.started()
                await trio.sleep_forever()
            finally:
                self._table.on_settle = lambda member: None

    # Learning

    def _settle(self, member: Member) -> None:
        is_asked = member.reachable and not member.replica.models
        if member.learned_models != UNASKED and not (is_asked and member in self._asking):
            self._table.learn_models(member, UNASKED)
        if is_asked and member not in self._asking:
            self._asking[member] = trio.CancelScope(), trio.Event()
            self._nursery.start_soon(self._keep_asking, member, *self._asking[member])
        elif not is_asked and member in self._asking:
            scope, asked = self._asking.pop(member)
            scope.cancel()
            asked.set()
        for name in self._models.pop(member, None) or ():
            self._listed_at.pop(name, None)
            self._listed_at[name] = self._table.clock()
        while len(self._listed_at) > KEPT_NAMES:
            del self._listed_at[next(iter(self._listed_at))]
        if member.listed:
            known = member.replica.models or self._described.get(member)
            self._models[member] = None if known is None else frozenset(known)
        else:
            self._described.pop(member, None)
        self._is_surveyed = False

    async def _keep_asking(
        self, member: Member, scope: trio.CancelScope, asked: trio.Event
    ) -> None:
        table, backoff = self._table, Backoff(0.1, 1)
        with scope:
            while True:
                status, answer = await self._ask(member, "models")
                asked.set()
                if status == 503:
                    table.observer.probe(member)  # It may be down, and no call has shown it.
                    await trio.sleep(backoff.next_delay())
                    continue
                if status in (401, 403) and member.learned_models == UNASKED:
                    logger.warning(
                        "replica %r does not tell its models without a key, so it may be sent any; "
                        "pass --replica-api-key, or list them in its record",
                        member.replica.id,
                    )
                # A passing error must not turn a replica with models into one that takes any.
                if status == 200 or member.learned_models == UNASKED:
                    self._take(member, _read_list(answer) if status == 200 else {})
                backoff.reset()
                seconds = max(ASK_SECONDS, len(table.members) / ASK_RATE)
                await trio.sleep(seconds * random.uniform(0.8, 1))

    def _take(self, member: Member, described: Descriptions) -> None:
        self._described[member] = described
        if (names := tuple(sorted(described))) != member.learned_models:
            logger.info("replica %r has the models %r", member.replica.id, list(names))
            self._table.learn_models(member, names)
            self._table.settle(member)

    async def wait_asked(self) -> None:
        """Wait until each replica that can be reached has been asked once."""
        await trio.lowlevel.checkpoint()
        for _, asked in list(self._asking.values()):
            await asked.wait()

    # Routing

    def resolve(self, name: str, allowed: frozenset[str] | None = None) -> tuple[str, str]:
        """The model that a request is to name, and the one that it is routed by.

        That may be one that has no replica now. The request then waits for one, or gets a 503.

        Raises:
            GatewayError: There is no such model.
        """
        table = self._table
        if name in table.aliases:
            first = min(table.aliases[name], key=self.rank)
            return first, first
        if name in table.models or UNLISTED in table.models or not table.members:
            return name, name
        self._survey()
        # A model whose replica is down or restarting must not be answered by another model.
        if name in self._listed_at:
            is_down = any(name in models for models in self._models.values() if models)
            if is_down or table.clock() < self._listed_at[name] + RESTART_SECONDS:
                return name, name
        elif any(name in models for models in table.aliases.values()):
            return name, name
        # A replica that is starting may have this model, unless the name was in use before it came.
        elif (common := self._common & (allowed or self._common)) and (
            name in self._stood_in_for or not self._has_unasked
        ):
            if len(self._stood_in_for) < KEPT_NAMES and len(name) < 200:
                self._stood_in_for.add(name)
            return name, min(common)
        if self._has_unasked:
            return name, name
        raise unknown_model(name)

    def knows(self, name: str) -> bool:
        """Whether a name is or was a model's, or is an alias."""
        return name in self._table.models or name in self._listed_at or name in self._table.aliases

    def rank(self, model: str) -> int:
        """0 if a model has a healthy replica, 1 if it has only others, and else 2."""
        pool = self._table.pool(model, None)
        return 0 if pool.healthy else 1 if pool.unhealthy else 2

    def replicas_differ(self) -> bool:
        """Whether it matters which replica gets a request that names no model."""
        self._survey()
        return self._differ

    def _survey(self) -> None:
        if self._is_surveyed:
            return
        kinds = set(self._models.values())
        self._is_surveyed, self._has_unasked = True, None in kinds
        known = [each for each in kinds if each]
        self._differ = len(known) > 1
        is_stated = any(member.replica.models for member in self._models)
        self._common = known[0] if len(known) == 1 and not is_stated else frozenset()

    # Describing

    def names(self) -> list[str]:
        """The models that have a replica now, and the aliases."""
        names = {*self._table.models, *self._table.aliases} - {UNLISTED, *UNASKED}
        return sorted(names)

    async def describe(self) -> Descriptions:
        """Every model as its engine describes it, and every alias as the model that it is now."""

        async def ask(member: Member) -> None:
            with trio.move_on_after(1):
                status, answer = await self._ask(member, "models")
                if status == 200 and member.listed:
                    self._described[member] = _read_list(answer)

        now, table = self._table.clock(), self._table
        if now > self._described_at + ASK_SECONDS:
            self._described_at = now
            stated = {each.replica.models: each for each in table.members.values() if each.pools}
            async with trio.open_nursery() as nursery:
                for models, member in stated.items():
                    if models:
                        nursery.start_soon(ask, member)
        given = {name: one for each in self._described.values() for name, one in each.items()}
        plain = {"object": "model", "created": 0, "owned_by": table.service}
        return {
            name: {"id": name, **plain, **given.get(self.resolve(name)[0], {})} | {"id": name}
            for name in self.names()
        }


def unknown_model(name: str) -> GatewayError:
    detail = f"no replica serves the model {name[:200]!r}; /v1/models lists those that exist"
    return GatewayError(404, "model_not_found", detail)


def _read_list(answer: object) -> Descriptions:
    """llama.cpp gives a model's further names as ``aliases``."""
    data = answer.get("data") if isinstance(answer, dict) else None
    described: Descriptions = {}
    for each in data if isinstance(data, list) else ():
        if isinstance(each, dict):
            more = each.get("aliases")
            names = [each.get("id"), *(more if isinstance(more, list) else ())]
            described |= {name: each for name in names if name and isinstance(name, str)}
    return described
