"""A service of model servers, and the questions that a gateway asks them on its own account."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, quote, urlencode

import msgspec
import trio

from ..._core.errors import LongPollError
from ..._core.source import Source
from ..._http.messages.heads import Headers
from ..._routing.policies.affinity import LOAD_FACTOR, ConsistentHash, ModelAffinity, choose_by_key
from ..._routing.policies.policy import Candidate, Policy, RoutingContext
from ..._routing.policies.prefix import PrefixAffinity
from ..._routing.replicas.member import Member
from ..._routing.replicas.table import Table
from ...transports.http._messages import Request
from ..errors import GatewayError
from .catalog import Catalog
from .owners import Owners
from .usage import Usage

#: How long a replica has for an answer, and how many are asked at once for one request.
ASK_SECONDS = 5.0
AT_ONCE = 32
#: A list is read from each replica in pages of this many things, and in at most as many pages.
PAGE = 100


class _ByKey:
    """Chooses among replicas that have as much of a prompt cached as each other."""

    def __init__(self, then: Policy | None) -> None:
        self._usual = ConsistentHash(then=then)

    def choose(self, candidates: Sequence[Candidate], context: RoutingContext) -> Candidate | None:
        if context.key is None or context.prefix is None:
            return self._usual.choose(candidates, context)
        # No cache is at stake here, and reading a long prompt holds up an engine's other calls.
        return choose_by_key(candidates, context.key, LOAD_FACTOR, slack=0.5)


def policy_for_models(then: Policy | None = None) -> Policy:
    """A long prompt goes where most of it is cached. Else its key decides, in every gateway."""
    return ModelAffinity(then=PrefixAffinity(_ByKey(then)))


class Asking(NamedTuple):
    """What comes before ``/v1/`` in the path of a question, and its headers."""

    base: bytes
    headers: Headers


class ModelService:
    """Its models, its stored things, and what has been used of it.

    Args:
        base: What comes before ``/v1/`` in the paths of its API.
        authorization: The header that the replicas require, if the gateway has their key.
        store: Where the owners of stored things are noted, if there are tenants.
    """

    def __init__(
        self, table: Table, base: bytes, authorization: bytes | None, store: Source | None
    ) -> None:
        self.table, self.base, self.has_tenants = table, base, store is not None
        self._authorization = authorization
        self.catalog = Catalog(table, self._ask)
        self.owners = Owners(table.service, store)
        self.usage = Usage()

    async def _ask(
        self, member: Member, path: str, asking: Asking | None = None
    ) -> tuple[int, Any]:
        """This takes no slot, so that it is answered however busy the replica is."""
        base, headers = asking or Asking(self.base, ())
        if self._authorization is not None:
            headers = [*(dict(headers) | {b"authorization": self._authorization}).items()]
        request = Request("GET", f"{quote(base, safe='/%')}/v1/{path}", headers)
        with trio.move_on_after(ASK_SECONDS):
            try:
                if member.connection is not None:
                    response = (await member.connection.call(request)).value
                    is_passing = response.status == 429 or 500 <= response.status != 501
                    if response.status != 200:
                        return 503 if is_passing else response.status, None
                    return 200, msgspec.json.decode(response.body)
            except (ValueError, msgspec.DecodeError):
                return 404, None
            except (LongPollError, OSError, trio.ClosedResourceError):
                pass
        return 503, None

    async def _ask_all(self, ask: Callable[[Member], Any]) -> dict[Member, tuple[int, Any]]:
        """One that is set aside or cannot be reached counts as unable to answer now."""
        answers = dict.fromkeys(self.table.members.values(), (503, None))
        limiter = trio.CapacityLimiter(AT_ONCE)

        async def ask_one(member: Member) -> None:
            async with limiter:
                answers[member] = await ask(member)

        async with trio.open_nursery() as nursery:
            for member in answers:
                if member.reachable and not member.set_aside:
                    nursery.start_soon(ask_one, member)
        return dict(answers)

    def known_holder(self, id: str, owner: str) -> str | None:
        """The replica that has a thing of this owner's, if that is known and it is usable."""
        if (note := self.owners.notes.get(id)) is None or note.owner != owner:
            return None
        member = self.table.members.get(note.replica)
        return note.replica if member is not None and member.pools else None

    async def find_holders(
        self, collection: str, id: str, owner: str, asking: Asking
    ) -> set[str] | None:
        """The replicas that have a thing. None if no replica has it, which any of them can say.

        Raises:
            GatewayError: It is not this owner's, or a replica that may have it cannot be asked.
        """
        await self.owners.check(id, owner)
        if (holder := self.known_holder(id, owner)) is not None:
            return {holder}
        path = f"{collection}/{quote(id, safe='', errors='replace')}"
        answers = await self._ask_all(partial(self._ask, path=path, asking=asking))
        holders = {member.replica.id for member, (status, _) in answers.items() if status == 200}
        if len(holders) == 1:
            self.owners.add(id, owner, collection, *holders)
        if not holders and any(status == 503 for status, _ in answers.values()):
            raise _cannot_ask(f"has {id[:200]!r}")
        return holders or None

    async def list_things(
        self, collection: str, query: bytes, owner: str, asking: Asking
    ) -> dict[str, Any]:
        """A page of what this owner has on all the usable replicas, the newest first."""
        asked = dict(parse_qsl(query.decode("latin-1")))
        cursor = "after_id" if b"anthropic-version" in dict(asking.headers) else "after"
        after, before = asked.pop(cursor, None), asked.pop("before_id", None)
        if not (limit := asked.pop("limit", "10000" if cursor == "after" else "20")).isdecimal():
            raise GatewayError(400, "bad_request", "limit must be a whole number")
        things: dict[str, Any] = {}

        async def read_pages(member: Member) -> tuple[int, None]:
            where = {**asked, "limit": str(PAGE)}
            for _ in range(PAGE):
                status, page = await self._ask(member, f"{collection}?{urlencode(where)}", asking)
                has_list = isinstance(page, dict) and isinstance(page.get("data"), list)
                data = page["data"] if has_list else []
                found = [each for each in data if isinstance(each, dict) and "id" in each]
                things.update((str(each["id"]), each) for each in found)
                if not found or not page.get("has_more"):
                    break
                where[cursor] = found[-1]["id"]
            return status, None

        answers = await self._ask_all(read_pages)
        statuses = {status for member, (status, _) in answers.items() if member.pools}
        if 503 in statuses or not statuses:
            raise _cannot_ask(f"has {collection}")
        if 200 not in statuses:
            detail = f"the replicas do not list {collection}"
            raise GatewayError(min(statuses, key=lambda each: each == 404), "not_found", detail)
        notes = self.owners.notes
        own = [
            id
            for id in things
            if not self.has_tenants or getattr(notes.get(id), "owner", None) == owner
        ]
        own.sort(key=lambda id: (str(things[id].get("created_at")), id))
        if asked.get("order") != "asc":
            own.reverse()
        if (named := after or before) is not None and named not in own:
            raise GatewayError(400, "bad_request", f"the list has no {named[:200]!r} to go on from")
        left = own[: own.index(before)] if before else own[own.index(after) + 1 if after else 0 :]
        ids = left[-int(limit[:9]) :] if before else left[: int(limit[:9])]
        first, last = (ids[0], ids[-1]) if ids else (None, None)
        page = {"first_id": first, "last_id": last, "has_more": len(left) > len(ids)}
        return {"object": "list", "data": [things[id] for id in ids], **page}


def _cannot_ask(what: str) -> GatewayError:
    return GatewayError(503, "no_replica", f"a replica cannot be asked now whether it {what}")
