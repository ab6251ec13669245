"""The ready Pods that a Kubernetes Service selects, as replicas.

Pods are watched, and not the Service's EndpointSlices, because only they have the labels and the
annotations that fill a record. The Service is watched too, since its selector or ports may change.

lightkube finds the cluster and the credentials. Its own watch is not used: that cannot tell a
silent server from a quiet one, drops the reason for a refusal, and misses deletions after a 410.
"""

import logging
import os
import random
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any, NoReturn

import httpx2
import msgspec
import trio
import yaml
from lightkube import ApiError, ConfigError, KubeConfig
from lightkube.config import client_adapter

from ..._core.errors import AuthError
from ..._core.tasks.backoff import Backoff
from ..._core.tasks.nursery import open_hidden_nursery
from ..replica import Replica
from .naming import SERVER_NAME
from .targets import Findings

logger = logging.getLogger("trio_longpoll.discover")

#: How long the server may take to answer a request.
TIMEOUT = 10.0
#: The server is asked to end a watch within this time, so one that lasts longer has been cut off.
WATCH_SECONDS = 30
PLUGIN_SECONDS = 60
PAGE = 500

#: How the names of our labels and annotations begin.
OURS = "trio-longpoll/"
#: The well-known labels that fill a field which a Pod does not state under our name.
USUAL_LABELS = {"version": "app.kubernetes.io/version", "zone": "topology.kubernetes.io/zone"}


class Metadata(msgspec.Struct, rename="camel"):
    name: str = ""
    resource_version: str = ""
    deletion_timestamp: str | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    next_page: str = msgspec.field(default="", name="continue")


class Object(msgspec.Struct):
    """A Pod, a Service or a list of either. In a watch's error, it is a Status."""

    metadata: Metadata
    spec: dict[str, Any] = {}
    status: Any = {}
    items: list["Object"] = []
    code: int = 0
    message: str = ""


class Event(msgspec.Struct):
    type: str
    object: Object


class UnreadableError(Exception):
    """The server cannot be reached, or has answered with an error."""


class SetUpError(Exception):
    """There is no service account or kubeconfig that can be used."""


class Cluster:
    """One namespace of the cluster that this process is in, or that its kubeconfig names."""

    def __init__(self, http: httpx2.AsyncClient, namespace: str) -> None:
        self._http = http
        self.namespace = namespace

    async def follow(
        self,
        kind: str,
        selector: dict[str, str],
        replace: Callable[[list[Object]], None],
        update: Callable[[Object, bool], None],
    ) -> NoReturn:
        """Pass all the objects to ``replace``, and then each change, and whether it is a deletion.

        Raises:
            AuthError: The server refuses the credentials, or a right.
            UnreadableError: It has failed in any other way.
        """
        version = ""
        while True:
            listed = None
            if not version:
                listed, version = await self._list(kind, selector)
            seconds = random.randint(WATCH_SECONDS // 2, WATCH_SECONDS)
            query = {"watch": 1, "allowWatchBookmarks": 1, "timeoutSeconds": seconds}
            query_from = {**query, **selector, "resourceVersion": version}
            earliest_next = trio.current_time() + 1
            async with self._get(kind, query_from, seconds + TIMEOUT) as response:
                if listed is not None:  # Only now is it known that both rights are there.
                    replace(listed)
                version = await _read_events(response, version, update)
            await trio.sleep_until(earliest_next)

    async def _list(self, kind: str, selector: dict[str, str]) -> tuple[list[Object], str]:
        found, query = [], {**selector, "limit": PAGE}
        while True:
            async with self._get(kind, query, TIMEOUT) as response:
                page = msgspec.json.decode(await response.aread(), type=Object)
            found += page.items
            if not page.metadata.next_page:
                return found, page.metadata.resource_version
            query["continue"] = page.metadata.next_page

    @asynccontextmanager
    async def _get(
        self, kind: str, query: dict[str, Any], patience: float
    ) -> AsyncIterator[httpx2.Response]:
        path = f"api/v1/namespaces/{self.namespace}/{kind}"
        timeout = httpx2.Timeout(TIMEOUT, read=patience)
        try:
            async with self._http.stream("GET", path, params=query, timeout=timeout) as response:
                if not response.is_success:
                    await response.aread()
                    status = response.status_code
                    why = f"Kubernetes answers {status}: {ApiError(response=response)}"
                    raise AuthError(why) if status in (401, 403) else UnreadableError(why)
                yield response
        except (httpx2.HTTPError, msgspec.DecodeError, ConfigError, OSError) as error:
            why = str(error) or type(error).__name__
            raise UnreadableError(f"Kubernetes at {self._http.base_url}: {why}") from error


async def _read_events(
    response: httpx2.Response, version: str, update: Callable[[Object, bool], None]
) -> str:
    """Return the version from which to watch next, which is empty if it takes a new list."""
    unread = b""
    async with aclosing(response.aiter_bytes()) as parts:
        async for part in parts:
            *lines, unread = (unread + part).split(b"\n")
            for line in lines:
                event = msgspec.json.decode(line, type=Event)
                if event.type == "ERROR" and event.object.code != 410:
                    raise UnreadableError(f"Kubernetes ends the watch: {event.object.message}")
                version = event.object.metadata.resource_version
                if event.type not in ("BOOKMARK", "ERROR"):
                    update(event.object, event.type == "DELETED")
    return version


class _OnThread(httpx2.Auth):
    """Runs lightkube's synchronous authentication on a thread: its async one needs asyncio."""

    def __init__(self, auth: httpx2.Auth) -> None:
        self._auth = auth

    async def async_auth_flow(
        self, request: httpx2.Request
    ) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        flow = self._auth.sync_auth_flow(request)

        def advance(response: Any) -> httpx2.Request | None:
            try:
                return flow.send(response)
            except StopIteration:
                return None
            except (KeyError, TypeError, ValueError):
                raise ConfigError("the credential plugin has given no token") from None

        async def advance_in_time(response: Any) -> httpx2.Request | None:
            with trio.move_on_after(PLUGIN_SECONDS):
                return await trio.to_thread.run_sync(advance, response, abandon_on_cancel=True)
            raise ConfigError(f"the credential plugin has not ended in {PLUGIN_SECONDS} s")

        response = None
        while step := await advance_in_time(response):
            response = yield step


@asynccontextmanager
async def open_cluster(namespace: str) -> AsyncIterator[Cluster]:
    """With no namespace, it is that of this Pod or of the kubeconfig. Raises SetUpError."""
    try:
        file = os.environ.get("KUBECONFIG")  # As with kubectl, it wins over a service account.
        config = (KubeConfig.from_file(file) if file else KubeConfig.from_env()).get()
        assert config is not None
        http = client_adapter.AsyncClient(config, client_adapter.ConnectionParams())
    except yaml.YAMLError:  # Its message would quote the file, which has secrets.
        raise SetUpError("the kubeconfig is not valid YAML") from None
    except Exception as error:  # lightkube does not check the form of a file, and fails in any way.
        raise SetUpError(f"found no service account, and no usable kubeconfig: {error}") from None
    if http.auth is not None:  # Like kubectl, send no credential without TLS.
        http.auth = _OnThread(http.auth) if http.base_url.scheme == "https" else httpx2.Auth()
    async with http:
        yield Cluster(http, namespace or config.namespace)


async def follow_service(findings: Findings) -> NoReturn:
    name, _, namespace = findings.target.endpoint.host.partition(".")
    backoff = Backoff(0.2, 5)
    while True:
        started = trio.current_time()
        try:
            # Opened anew after each failure, which a renewed token or certificate may cure.
            async with open_cluster(namespace) as cluster:
                await _Service(cluster, name, findings).follow()
        except (AuthError, SetUpError, UnreadableError) as error:
            # After the start, even a refusal may pass: a server that is starting knows no roles.
            if not findings.tried.is_set() and not isinstance(error, UnreadableError):
                kind = AuthError if isinstance(error, AuthError) else ValueError
                raise kind(f"cannot read {findings.target.text}: {error}") from None
            findings.fail(str(error))
        if trio.current_time() - started > backoff.longest:
            backoff.reset()
        await trio.sleep(backoff.next_delay())


class _Service:
    """Follows a Service and its Pods until either watch fails."""

    def __init__(self, cluster: Cluster, name: str, findings: Findings) -> None:
        self._cluster, self._name, self._findings = cluster, name, findings
        self._selection: tuple[str, int | str] | None = None
        self._pods = trio.CancelScope()

    async def follow(self) -> None:
        async with open_hidden_nursery() as self._nursery:
            await self._cluster.follow(
                "services",
                {"fieldSelector": f"metadata.name={self._name}"},
                lambda listed: self._select(listed[0] if listed else None),
                lambda service, is_deleted: self._select(None if is_deleted else service),
            )

    def _select(self, service: Object | None) -> None:
        """Follow the Pods that the Service now selects, in place of those that it did."""
        selection = None
        if service is not None and (labels := service.spec.get("selector")):
            given = self._findings.target.endpoint.port
            ports = {
                each["port"]: each["targetPort"]
                for each in service.spec.get("ports", ())
                if each["protocol"] == "TCP"
            }
            selection = ",".join(map("=".join, labels.items())), ports.get(given, given)
            if selection == self._selection:
                return
        self._pods.cancel()
        self._selection, self._pods = selection, trio.CancelScope()
        if selection is None:
            self._findings.update(dict.fromkeys(self._findings.replicas))
            lack = "does not exist" if service is None else "has no selector"
            self._findings.fail(f"the Service {self._name}.{self._cluster.namespace} {lack}")
        else:
            self._nursery.start_soon(self._follow_pods, self._pods, *selection)

    async def _follow_pods(self, scope: trio.CancelScope, labels: str, port: int | str) -> None:
        def replace(pods: list[Object]) -> None:
            self._findings.replace(filter(None, [self._describe(pod, port) for pod in pods]))

        def update(pod: Object, is_deleted: bool) -> None:
            replica = None if is_deleted else self._describe(pod, port)
            self._findings.update({self._id(pod): replica})

        with scope:
            await self._cluster.follow("pods", {"labelSelector": labels}, replace, update)

    def _id(self, pod: Object) -> str:
        port = self._findings.target.endpoint.port
        return f"{pod.metadata.name}.{self._cluster.namespace}:{port}"

    def _describe(self, pod: Object, port: int | str) -> Replica | None:
        """The replica that a Pod is, or None if it is to get no calls."""
        id, status = self._id(pod), pod.status
        conditions = {each["type"]: each["status"] for each in status.get("conditions", ())}
        is_ready = conditions.get("Ready") == "True" and status.get("podIP")
        if not is_ready or pod.metadata.deletion_timestamp:
            return None
        try:
            fields = _read_fields(pod)
            fields["metadata"][SERVER_NAME] = f"{self._name}.{self._cluster.namespace}.svc"
            return self._findings.replica_at(status["podIP"], _find_port(pod, port), id, **fields)
        except ValueError as error:
            # As with any malformed record, a replica that is in use goes on as it was.
            last = self._findings.replicas.get(id)
            logger.error("%s the Pod %r: %s", "not updating" if last else "skipping", id, error)
            return last


def _find_port(pod: Object, port: int | str) -> int:
    if isinstance(port, int):
        return port
    for container in (*pod.spec["containers"], *pod.spec.get("initContainers", ())):
        for each in container.get("ports", ()):
            if each.get("name") == port:
                return int(each["containerPort"])
    raise ValueError(f"it has no port named {port!r}")


def _read_fields(pod: Object) -> dict[str, Any]:
    """The fields of the record that a Pod states. An annotation wins over a label."""
    labels = pod.metadata.labels
    stated = labels | pod.metadata.annotations
    fields: dict[str, Any] = {"node": pod.spec.get("nodeName"), "metadata": {"labels": labels}}
    for field, usual in USUAL_LABELS.items():
        fields[field] = stated.get(OURS + field) or labels.get(usual) or None
    fields["models"] = filter(None, map(str.strip, stated.get(f"{OURS}models", "").split(",")))
    for name, kind in {"max-ongoing-requests": int, "weight": float}.items():
        if (text := stated.get(OURS + name)) is not None:
            try:
                fields[name.replace("-", "_")] = msgspec.convert(text, kind, strict=False)
            except msgspec.ValidationError:
                raise ValueError(f"its {OURS}{name} must be a number, not {text!r}") from None
    return fields
