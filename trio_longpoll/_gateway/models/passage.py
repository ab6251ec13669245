"""A request to a service of models: which model and which replica it needs, and what it used."""

import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Literal
from urllib.parse import unquote

import attrs
import msgspec

from ..._http.machines.server import Head, Request, ignore
from ..._http.messages.heads import Headers
from ..._routing.calls.call import CallSpec, Where
from ..errors import GatewayError, as_gateway_error, new_request_id
from ..keys import Tenant
from ..passage import Passage, Shared
from ..paths import read_loosely
from . import reading
from .apis import JSON, Route, encode_error, find_route, is_anthropics
from .catalog import unknown_model
from .reading import Fields
from .service import Asking, ModelService
from .usage import OTHER, OVERLAP, find_counts, may_have_counts, tokens_of

#: The largest JSON body that is read for its model, which images make large; and form, for audio.
MAX_JSON_BYTES, MAX_FORM_BYTES = 32 * 2**20, 128 * 2**20
#: The most references to stored things in one request.
MAX_REFERENCES = 100

_is_request_id = re.compile(rb"[!-~]{1,128}").fullmatch
_find_first_event = re.compile(rb"^data: ?(.*)\r?\n\r?\n", re.MULTILINE).search
_NO_FIELDS = Fields()


@attrs.define(eq=False)
class ModelPlan:
    """What follows from the head of a request to a service of models."""

    service: ModelService
    route: Route
    body_kind: Literal["json", "form", None]
    model_in_query: str | None
    #: The models that its key may use, if not all.
    allowed: frozenset[str] | None
    #: Its tenant, as metrics name it, and as the owner of stored things.
    label: str
    owner: str
    is_conversation: bool
    #: Whether the response names a new thing, whose owner and replica are to be noted.
    makes_a_thing: bool

    @property
    def reads_body(self) -> int:
        return {"json": MAX_JSON_BYTES, "form": MAX_FORM_BYTES, None: 0}[self.body_kind]

    def headers_for_replica(self, headers: Headers) -> Headers:
        """The id is written for each request. A response that is read must not be compressed."""
        dropped = b"x-request-id", b"accept-encoding" * self.makes_a_thing
        return [each for each in headers if each[0] not in dropped]


def plan_for_models(
    service: ModelService, head: Head, tenant: Tenant | None, stated_tenant: str | None
) -> ModelPlan:
    """Raises GatewayError if the request's key may not call its path."""
    path = read_loosely(head.path)
    route = find_route(head.method, path.removeprefix(service.base))
    if head.upgrade is not None and route.kind == "list":  # A WebSocket's frames can name anything.
        route = Route("other" if service.has_tenants else "open")
    allowed = tenant.rights.models if tenant else None
    # A file of requests can name any model, so it would get round a key's list of them.
    is_batch = route.collection == "batches" and not route.id and head.method == "POST"
    # An engine may read an oddly spelt prefix as one of its own routes.
    has_prefix = path.removeprefix(service.base).find(b"/v1/") > 0
    is_odd = has_prefix and not head.path.startswith(path[:-1])
    is_special = route.kind == "other" or is_odd or (is_batch and allowed is not None)
    if is_special and tenant and not path.startswith(tenant.rights.paths):
        detail = "this key may not call this path; an operator can add it to the key's `paths`"
        raise GatewayError(403, "forbidden_path", detail)
    kind = (head.named.get(b"content-type") or b"").lower()
    body_kind: Literal["json", "form", None] = None
    if route.collection == "files":
        pass  # An upload is passed on as it comes.
    elif head.method == "POST" and not kind.startswith(b"multipart/"):
        # llama.cpp reads JSON whatever its label, and ``curl -d`` labels it as a form.
        is_json = not kind or b"json" in kind or b"urlencoded" in kind
        body_kind = "json" if is_json or route.kind in ("inference", "stored") else None
    elif head.method == "POST" and route.kind == "inference":
        body_kind = "form"
    # A batch that has finished names its files of results, which are new things too.
    names_a_batch = route.collection.endswith("batches")
    return ModelPlan(
        *(service, route, body_kind, reading.model_in_query(head.query), allowed),
        (stated_tenant or (tenant.name if tenant else ""))[:100],
        "/".join(filter(None, [tenant.owner if tenant else None, stated_tenant])),
        route.collection in ("responses", "conversations"),
        route.is_the_thing and (names_a_batch or not route.id),
    )


class ModelPassage(Passage):
    """A passage with an id, which reads a request for its model and a response for its tokens."""

    __slots__ = ("_counts", "_first", "_holders", "_model", "_named", "_read", "_tail")

    def __init__(self, shared: Shared, request: Request) -> None:
        Passage.__init__(self, shared, request)
        id = request.head.named.get(b"x-request-id")
        if id is None or not _is_request_id(id):
            id = new_request_id()
        self.id_line = b"x-request-id: %b\r\nrequest-id: %b\r\n" % (id, id)
        #: The model as the caller has named it, and as the request is routed.
        self._named: str | None = None
        self._model: str | None = None
        #: The replicas that have the stored things that it refers to, once they are found.
        self._holders: set[str] | None = None
        self.waited = 0.0
        #: The seconds until the first event of a stream.
        self._first: float | None = None
        self._tail = b""
        self._counts: dict[bytes, bytes] = {}
        #: The start of a response that names a new thing, until that has been noted.
        self._read: bytearray | None = None

    # The request

    def route(self) -> None:
        own: ModelPlan = self.plan.of_models
        body, fields, in_form = self.body or b"", None, None
        if own.body_kind == "json":
            fields = reading.read_json(body)
            # An engine might read in it what the gateway could not: another's thing, or a model.
            if fields is None and body and own.service.has_tenants and own.route.kind != "other":
                raise GatewayError(400, "bad_request", "the body must be JSON, and not compressed")
        elif own.body_kind == "form":
            in_form = reading.find_model_in_form(self.request.head.named[b"content-type"], body)
        elif own.route.kind == "models" and own.service.catalog.names():
            return self._later(self._describe_models)
        elif own.route.kind == "list":
            return self._later(self._list_things)
        references = reading.find_references(fields, body) if fields else []
        if own.route.id:
            references.append((own.route.collection, own.route.id))
        if references and self._holders is None:
            return self._later(partial(self._find_holders, references))
        return self._route_by_model(own, fields or _NO_FIELDS, in_form)

    def _route_by_model(self, own: ModelPlan, fields: Fields, in_form: slice | None) -> None:
        head, body, given = self.request.head, self.body, self.plan.spec
        is_batch = own.route.collection == "messages/batches"
        named = reading.model_of_batch(fields.requests) if is_batch else fields.model
        if body is not None and in_form is not None:
            named = body[in_form].decode(errors="replace")
        target, model, where = head.target, None, self._where() if self._holders else None
        if name := named if named and type(named) is str else own.model_in_query:
            self._named = name
            if own.allowed is not None and name not in own.allowed:
                raise _not_allowed(name)
            to_name, model = self._resolve(name)
            if to_name == name:
                pass
            elif body is None or name is not named:
                target = reading.with_model_in_query(head.path, head.query, to_name)
            elif in_form is not None:
                body = body[: in_form.start] + to_name.encode() + body[in_form.stop :]
            else:
                body = reading.with_model_in_json(body, to_name, is_batch)
        elif own.route.kind == "inference":
            self._check_unnamed(own)
        key, prefix = given.key, None
        if key is None:
            if messages := fields.messages or (own.is_conversation and fields.input):
                key, prefix = reading.read_conversation(fields, messages)
            elif own.route.kind == "stored":
                # A later request may use several of them, so they must be on one replica.
                key = f"things of {own.owner}"
            else:
                prefix = reading.read_prompt(fields)
        if own.makes_a_thing and fields.store is not False:
            self._check_chosen_id(own, fields.request_id)
            self._read = bytearray()
        if self._gathering is not None and self._model is None:
            self._gathering.assign_to((own.service, model, given.tenant))
        self._model = model
        preferred, is_idempotent, priority = model or given.model, given.idempotent, given.priority
        spec = CallSpec(
            None, key, preferred, where, is_idempotent, priority, prefix, given.tenant, bool(model)
        )
        self._relay(spec, target, body)

    def _resolve(self, name: str) -> tuple[str, str]:
        """The model to name and the one to route by, which the stored things may narrow."""
        own: ModelPlan = self.plan.of_models
        service = own.service
        if not self._holders:
            return service.catalog.resolve(name, own.allowed)
        members = filter(None, map(service.table.members.get, self._holders))
        offered = [member.models for member in members]
        aliased = [(each, each) for each in service.table.aliases.get(name, ())]
        for to_name, model in aliased or [service.catalog.resolve(name, own.allowed)]:
            if any(model in models or not models for models in offered):
                return to_name, model
        detail = f"what this request refers to is stored on a replica that lacks {name[:200]!r}"
        raise GatewayError(400, "model_not_with_stored", detail)

    def _where(self) -> Where:
        holders = self._holders or set()
        return lambda replica: replica.id in holders

    def _check_unnamed(self, own: ModelPlan) -> None:
        is_directed = self._holders or self.plan.spec.model is not None
        if own.allowed is not None or (not is_directed and own.service.catalog.replicas_differ()):
            detail = "name a model, in a body that is valid JSON and is not compressed"
            raise GatewayError(400, "model_required", f"{detail}; /v1/models lists them")

    def _check_chosen_id(self, own: ModelPlan, id: object) -> None:
        note = own.service.owners.notes.get(id) if isinstance(id, str) else None
        if note is not None and note.owner != own.owner:
            raise GatewayError(400, "bad_request", "this request_id is in use")

    def has_another_way(self) -> bool:
        try:
            return self._named is not None and self._resolve(self._named)[1] != self._model
        except GatewayError:
            return True

    # What needs a task

    def _later(self, work: Callable[[], Awaitable[None]]) -> None:
        """Go on with work that waits. It must end this passage, or route it."""

        async def run() -> None:
            try:
                await work()
            except Exception as error:
                self.end(as_gateway_error(error))
            except BaseException:
                self.end()
                raise

        connection = self.request.connection
        self.request.on_change, connection.deadline.action = ignore, None
        connection.server.start_soon(run)

    def _asking(self) -> Asking:
        """How to ask replicas for this caller. A gateway with no keys leaves those to them."""
        names = [b"anthropic-version", b"anthropic-beta"]
        names += [] if self._shared.keys.required else [b"authorization", b"x-api-key"]
        base, has_version, _ = self.request.head.path.partition(b"/v1/")
        headers = [each for each in self.plan.headers if each[0] in names]
        return Asking(base if has_version else self.plan.of_models.service.base, headers)

    async def _find_holders(self, references: list[tuple[str, str]]) -> None:
        own: ModelPlan = self.plan.of_models
        if len(references) > MAX_REFERENCES:
            detail = f"a request may refer to at most {MAX_REFERENCES} stored things"
            raise GatewayError(400, "bad_request", detail)
        asking = self._asking()
        found = [await own.service.find_holders(*each, own.owner, asking) for each in references]
        known = [each for each in found if each]
        self._holders = set.intersection(*known) if known else set()
        if known and not self._holders:
            detail = "the things that this request refers to are stored on different replicas"
            raise GatewayError(400, "bad_request", detail)
        if self.request.is_gone:
            self.end()
        else:
            self.route()

    async def _list_things(self) -> None:
        own: ModelPlan = self.plan.of_models
        query, asking = self.request.head.query, self._asking()
        page = await own.service.list_things(own.route.collection, query, own.owner, asking)
        self.answer(200, JSON, msgspec.json.encode(page))

    async def _describe_models(self) -> None:
        own: ModelPlan = self.plan.of_models
        head, described = self.request.head, await own.service.catalog.describe()
        allowed = described if own.allowed is None else own.allowed
        models = [each for name, each in described.items() if name in allowed]
        whole: dict[str, Any] = {"object": "list", "data": models}
        if is_anthropics(head):
            for each in models:
                each |= {"type": "model", "display_name": each["id"], "created_at": _EPOCH}
            ends = [each["id"] for each in models] or [None]
            whole |= {"has_more": False, "first_id": ends[0], "last_id": ends[-1]}
        if name := unquote(head.path.partition(b"/models/")[2].decode("latin-1")):
            if not (named := [each for each in models if each["id"] == name]):
                raise unknown_model(name)
            whole = named[0]
        self.answer(200, JSON, msgspec.json.encode(whole))

    # The response

    def pass_on(self, data: bytes, is_last: bool) -> None:
        if not self.sent_bytes and data and self.has_events:
            self._first = self.request.connection.server.reactor.clock() - self._began_at
        self.sent_bytes += len(data)
        text = self._tail + data
        self._tail = text[-OVERLAP:]
        if may_have_counts(text):
            self._counts.update(find_counts(text))  # Of each kind, the last is the true one.
        if self._read is not None:
            self._note_thing(self._read, data, is_last)
        self.has_news = may_have_counts if self._read is None else bool

    def _note_thing(self, so_far: bytearray, data: bytes, is_last: bool) -> None:
        """Note the owner before the caller can learn the id. A stream's first event has it."""
        so_far += data
        event = _find_first_event(so_far) if self.has_events else None
        if not (event or is_last or len(so_far) > MAX_JSON_BYTES):
            return
        own: ModelPlan = self.plan.of_models
        self._read = None
        thing = reading.read_thing(event[1] if event else so_far)
        if thing is not None and self.status < 300 and self.replica is not None:
            add = partial(own.service.owners.add, owner=own.owner, replica=self.replica)
            add((thing.response or thing).id, collection=own.route.collection)
            add(thing.output_file_id, collection="files")
            add(thing.error_file_id, collection="files")

    def _encode(self, error: GatewayError, id: bytes) -> tuple[Headers, bytes]:
        head = self.request.head
        if b"/v1/" not in head.path and find_route(head.method, head.path + b"/").kind == "other":
            return error.as_problem(id)
        is_idempotent = head.method in self._shared.settings.idempotent_methods
        return encode_error(error, head, id, is_idempotent)

    def _account(self, code: str | None) -> None:
        if (plan := self.request.head.notes) is not None:
            own: ModelPlan = plan.of_models
            if own.route.kind == "inference":
                self._count(own, code)
            elif self.request.head.method == "DELETE" and self.status // 100 == 2:
                own.service.owners.remove(own.route.id if own.route.is_the_thing else "")
        if self._shared.settings.access_log or self._trace is not None:
            super()._account(code)

    def _count(self, own: ModelPlan, code: str | None) -> None:
        series, status = own.service.usage[self._label(own), own.label], self.status
        series.requests[code or ("" if 0 < status < 400 else str(status or "caller_left"))] += 1
        series.duration.add(self.request.connection.server.reactor.clock() - self._began_at)
        if self.waited:
            series.queue_time.add(self.waited)
        if self._first is not None:
            series.time_to_first_token.add(self._first)
        if self._counts and own.route.runs_model:
            taken, given = tokens_of(self._counts, own.route.is_anthropics)
            series.input_tokens += taken
            series.output_tokens += given

    def _label(self, own: ModelPlan) -> str:
        """A name that no replica has had is the caller's own text, and there is no end of those."""
        name = self._model or self._named
        return name if name and own.service.catalog.knows(name) else OTHER

    def _facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"request_id": self.id_line.split()[1].decode()}
        if (plan := self.request.head.notes) is not None:
            own: ModelPlan = plan.of_models
            facts |= {
                "tenant": own.label or None,
                "model": self._named and self._label(own),
                "queue_seconds": round(self.waited, 4),
                "first_token_seconds": self._first and round(self._first, 4),
            }
            if self._counts and own.route.runs_model:
                counts = tokens_of(self._counts, own.route.is_anthropics)
                facts["input_tokens"], facts["output_tokens"] = counts
        return {name: value for name, value in facts.items() if value is not None}


#: Anthropic's API gives this for a model whose date is not known.
_EPOCH = "1970-01-01T00:00:00Z"


def _not_allowed(name: str) -> GatewayError:
    detail = f"this key may not use the model {name[:200]!r}; /v1/models lists those that it may"
    return GatewayError(403, "model_not_allowed", detail)
