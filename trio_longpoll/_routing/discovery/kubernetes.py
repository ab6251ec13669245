"""The ready Pods that a Kubernetes Service selects, as replicas.

Pods are watched, and not the Service's EndpointSlices, because only they have the labels and the
annotations that fill a record. The Service is watched too, since its selector or ports may change.
"""

import logging
from typing import Any, NoReturn

import msgspec
import trio

from ..._core.errors import AuthError
from ..._core.tasks.backoff import Backoff
from ..._core.tasks.nursery import open_hidden_nursery
from ..replica import Replica
from .cluster import Cluster, Object, SetUpError, UnreadableError, open_cluster
from .naming import SERVER_NAME
from .targets import Findings

logger = logging.getLogger("trio_longpoll.discover")

#: How the names of our labels and annotations begin.
OURS = "trio-longpoll/"
#: The well-known labels that fill a field which a Pod does not state under our name.
USUAL_LABELS = {"version": "app.kubernetes.io/version", "zone": "topology.kubernetes.io/zone"}


async def follow_service(findings: Findings) -> NoReturn:
    name, _, namespace = findings.target.endpoint.host.partition(".")
    backoff = Backoff(0.2, 5)
    while True:
        started = trio.current_time()
        try:
            # Opened anew after each failure, which a renewed token or certificate may cure.
            async with open_cluster(namespace) as cluster:
                await _Service(cluster, name, findings).follow()
        except UnreadableError as error:
            findings.fail(str(error))
        except (AuthError, SetUpError) as error:
            if not findings.tried.is_set():
                kind = AuthError if isinstance(error, AuthError) else ValueError
                raise kind(f"cannot read {findings.target.text}: {error}") from None
            # Later on, it may pass by itself: a server that is starting knows no roles yet.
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
        return (
            f"{pod.metadata.name}.{self._cluster.namespace}:{self._findings.target.endpoint.port}"
        )

    def _describe(self, pod: Object, port: int | str) -> Replica | None:
        """The replica that a Pod is, or None if it is to get no calls."""
        id, target, status = self._id(pod), self._findings.target, pod.status
        conditions = {each["type"]: each["status"] for each in status.get("conditions", ())}
        is_ready = conditions.get("Ready") == "True" and status.get("podIP")
        if not is_ready or pod.metadata.deletion_timestamp:
            return None
        try:
            fields = _read_fields(pod)
            fields.setdefault("max_ongoing_requests", self._findings.capacity)
            fields["metadata"][SERVER_NAME] = f"{self._name}.{self._cluster.namespace}.svc"
            return target.replica_at(status["podIP"], _find_port(pod, port), id, **fields)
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
