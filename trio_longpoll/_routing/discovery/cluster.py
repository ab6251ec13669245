"""Listing and watching objects on Kubernetes's API server.

lightkube finds the cluster and the credentials. Its own watch is not used: that cannot tell a
silent server from a quiet one, drops the reason for a refusal, and misses deletions after a 410.
"""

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

#: How long the server may take to answer a request.
TIMEOUT = 10.0
#: The server is asked to end a watch within this time, so one that lasts longer has been cut off.
WATCH_SECONDS = 30
PLUGIN_SECONDS = 60
PAGE = 500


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
