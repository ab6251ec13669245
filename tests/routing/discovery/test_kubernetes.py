"""Discovery from a real API server, with the guide's manifests and no right beyond its RBAC."""

import json
import os
import sys
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import httpx
import pytest
import trio
import yaml
from lightkube import KubeConfig
from trio_util import AsyncValue

from tests.cli.running import open_command, read_log_until
from tests.support.kubernetes import Namespace, run_kubernetes
from tests.support.programs import EXAMPLES, free_port
from trio_longpoll import AuthError, discover, open_client, open_view
from trio_longpoll._core.tasks.nursery import open_hidden_nursery
from trio_longpoll._http.server import ServerSettings, open_http_server
from trio_longpoll._routing.discovery import kubernetes as watching

FILES = [EXAMPLES / f"k8s-{name}.yaml" for name in ("llm", "gateway", "state")]
MANIFESTS = [each for file in FILES for each in yaml.safe_load_all(file.read_text())]
RBAC = "rbac.authorization.k8s.io/v1"
HTTP = [{"name": "http", "containerPort": 9000}]


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    with run_kubernetes(tmp_path_factory.mktemp("kubernetes")) as kubernetes:
        yield kubernetes


@pytest.fixture
def space(kubernetes, monkeypatch):
    """A namespace with all of the guide in it, and a kubeconfig for its service account."""
    space = Namespace(kubernetes)
    for manifest in MANIFESTS:
        space.create(manifest)
    space.token = space.token_of("llm-discovery")
    wait_for_right(space, "pods", "watch", True)
    monkeypatch.setenv(
        "KUBECONFIG", str(kubernetes.write_kubeconfig(space.name, token=space.token))
    )
    monkeypatch.setenv("no_proxy", "*")
    yield space
    space.call("DELETE", "deployments", api="apps/v1")


def wait_for_right(space, resource, verb, allowed):
    """The server takes a moment to act on a change of roles."""
    attributes = {"namespace": space.name, "resource": resource, "verb": verb, "name": "llm"}
    user = f"system:serviceaccount:{space.name}:llm-discovery"
    review = {"spec": {"user": user, "resourceAttributes": attributes}}
    path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
    while space.cluster.call("POST", path, review)["status"]["allowed"] != allowed:
        pass


def command_of(name, **flags):
    """The arguments of one of the guide's Deployments, with loopback for its addresses."""
    [deployment] = [
        each
        for each in MANIFESTS
        if (each["kind"], each["metadata"]["name"]) == ("Deployment", name)
    ]
    given = deployment["spec"]["template"]["spec"]["containers"][0]["args"]
    kept = [each for each in given if each.partition("=")[0].removeprefix("--") not in flags]
    return [*kept, *(f"--{flag}={value}" for flag, value in flags.items() if value is not None)]


@asynccontextmanager
async def open_pods(source, target="k8s+http://llm:8000"):
    """Give a function that waits until just these Pods are listed, and returns their records."""

    def by_pod(records):
        return {key.split("/")[2].partition(".")[0]: each for key, each in records.items()}

    async def listed(*names):
        with trio.fail_after(60):
            return by_pod(await view.wait_value(lambda it: by_pod(it).keys() == set(names)))

    async with discover(source, "llm", target), open_view(source, prefixes=["replicas/"]) as view:
        yield listed


async def test_a_pod_is_listed_while_it_is_selected_ready_and_not_terminating(space, host):
    for number, name in enumerate("abcd", 1):
        space.add_pod(name, f"127.0.0.{number}", HTTP)
    space.add_pod("other", "127.0.0.9", HTTP, labels={"app": "other"})
    async with open_pods(host) as listed:
        assert len((await host.get(prefixes=["replicas/"])).changed) == 4
        space.set_status("a", "127.0.0.1", ready=False)
        await listed("b", "c", "d")
        assert space.call("DELETE", "pods/b")["metadata"]["deletionTimestamp"]
        await listed("c", "d")
        space.call("PATCH", "pods/c", {"metadata": {"labels": {"app": "other"}}})
        space.set_status("a", "127.0.0.1")
        await listed("a", "d")
        space.call("PATCH", "services/llm", {"spec": {"selector": {"app": "other"}}})
        await listed("c", "other")
        space.call("DELETE", "services/llm")
        await listed()
        space.create(next(each for each in MANIFESTS if each["kind"] == "Service"))
        await listed("a", "d")


async def test_labels_annotations_and_ports_fill_the_record(space, host, caplog, monkeypatch):
    monkeypatch.setattr(watching, "PAGE", 1)
    labels = {"app": "llm", "app.kubernetes.io/version": "1.10", "trio-longpoll/zone": "label"}
    ours = {"zone": "east", "models": "org/a, b", "weight": "0.5", "max-ongoing-requests": "3"}
    annotations = {f"trio-longpoll/{name}": text for name, text in ours.items()}
    space.add_pod("a", "::1", HTTP, labels=labels, annotations=annotations)
    space.add_pod("bad", "127.0.0.1", HTTP, annotations={"trio-longpoll/weight": "heavy"})
    space.add_pod("portless", "127.0.0.1")
    async with open_pods(host, f"k8s+https://llm.{space.name}:8000/v1") as listed:
        assert (await listed("a"))["a"] | {"registration": ""} == {
            "address": "https://[::1]:9000/v1",
            "version": "1.10",
            "zone": "east",
            "node": "node",
            "models": ["org/a", "b"],
            "weight": 0.5,
            "max_ongoing_requests": 3,
            "metadata": {"labels": labels, "_server_name": f"llm.{space.name}.svc"},
            "registration": "",
        }
        assert "weight must be a number, not 'heavy'" in caplog.text
        assert "no port named 'http'" in caplog.text
        space.call("PATCH", "pods/a", {"metadata": {"annotations": {"trio-longpoll/weight": "-1"}}})
        space.call("PATCH", "pods/bad", {"metadata": {"annotations": None}})
        assert (await listed("a", "bad"))["a"]["weight"] == 0.5
    async with open_pods(host, "k8s+grpc://llm:50051") as listed:
        assert (await listed("bad", "portless"))["bad"]["address"] == "127.0.0.1:50051"


@pytest.mark.parametrize("resource", ["services", "pods"])
@pytest.mark.parametrize("verb", ["list", "watch"])
async def test_each_right_of_the_guide_is_needed_and_is_named(space, host, resource, verb):
    rules = space.call("GET", "roles/llm-discovery", api=RBAC)["rules"]
    next(rule for rule in rules if rule["resources"] == [resource])["verbs"].remove(verb)
    space.call("PATCH", "roles/llm-discovery", {"rules": rules}, RBAC)
    wait_for_right(space, resource, verb, False)
    with pytest.raises(AuthError, match=f'llm-discovery" cannot {verb} resource "{resource}"'):
        await open_pods(host).__aenter__()


async def test_after_a_410_it_lists_again_and_misses_no_deletion(space):
    """A server that has restarted no longer knows the changes since the list."""

    async def list_and_then_restart(*arguments):
        del cluster._list
        found = await cluster._list(*arguments)
        space.call("DELETE", "pods/a", gracePeriodSeconds=0)
        space.cluster.kill()
        space.cluster.start()
        return found

    def replace(pods):
        lists.value = [*lists.value, [each.metadata.name for each in pods]]

    lists = AsyncValue([])
    space.add_pod("a", "127.0.0.1")
    space.add_pod("b", "127.0.0.2")
    async with watching.open_cluster("") as cluster, open_hidden_nursery() as nursery:
        cluster._list = list_and_then_restart
        nursery.start_soon(cluster.follow, "pods", {}, replace, None)
        assert await lists.wait_value(lambda it: len(it) == 2) == [["a", "b"], ["b"]]


async def test_in_a_pod_it_uses_the_service_account_and_a_rotated_token(
    space, host, tmp_path, monkeypatch
):
    monkeypatch.setattr(watching, "WATCH_SECONDS", 2)
    monkeypatch.delenv("KUBECONFIG")
    monkeypatch.setattr(KubeConfig.from_env.__func__, "__defaults__", (tmp_path, ""))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(space.cluster.port))
    (tmp_path / "namespace").write_text(space.name)
    (tmp_path / "ca.crt").write_bytes(space.cluster.authority.read_bytes())
    (tmp_path / "token").write_text(space.token)
    space.add_pod("a", "127.0.0.1", HTTP)
    async with open_pods(host) as listed, open_view(host, prefixes=["_services/"]) as troubles:
        # The old token is refused once its account has been made anew.
        space.call("DELETE", "serviceaccounts/llm-discovery")
        space.create(next(each for each in MANIFESTS if each["kind"] == "ServiceAccount"))
        assert "401" in str(dict(await troubles.wait_value(bool)))
        await listed("a")
        (tmp_path / "token").write_text(space.token_of("llm-discovery"))
        space.add_pod("b", "127.0.0.2", HTTP)
        await listed("a", "b")
        await troubles.wait_value({})


def use_plugin(space, monkeypatch, program):
    plugin = {"command": sys.executable, "args": ["-c", program]}
    plugin["apiVersion"] = "client.authentication.k8s.io/v1beta1"
    monkeypatch.setenv("KUBECONFIG", str(space.cluster.write_kubeconfig(space.name, exec=plugin)))


async def test_a_kubeconfig_may_have_a_credential_plugin(space, host, monkeypatch):
    use_plugin(space, monkeypatch, f"print({json.dumps({'status': {'token': space.token}})!r})")
    space.add_pod("a", "127.0.0.1", HTTP)
    async with open_pods(host) as listed:
        await listed("a")


@pytest.mark.parametrize(
    ("program", "cause"), [("print('?')", "no token"), ("import time; time.sleep(3)", "not ended")]
)
async def test_a_credential_plugin_that_fails_is_named(
    space, host, monkeypatch, caplog, program, cause
):
    monkeypatch.setattr(watching, "PLUGIN_SECONDS", 0.1 if cause == "not ended" else 60)
    use_plugin(space, monkeypatch, program)
    async with open_pods(host):
        assert cause in caplog.text


@pytest.mark.parametrize("content", [None, "", "users: [secret", "clusters: 3"])
async def test_a_missing_or_broken_kubeconfig_is_named(space, host, tmp_path, monkeypatch, content):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    if content is not None:
        (tmp_path / "config").write_text(content)
    with pytest.raises(ValueError, match="kubeconfig") as caught:
        await open_pods(host).__aenter__()
    assert "secret" not in str(caught.value)


class Kubelet:
    """Does for the Pods of ``llm`` what a kubelet would, with a server of its own for each."""

    def __init__(self, space, port):
        self._space, self._port = space, port
        self._stops = {}
        #: The version of each Pod whose server is running.
        self.running = AsyncValue({})

    async def _call(self, function, *arguments, **options):
        return await trio.to_thread.run_sync(partial(function, *arguments, **options))

    async def run(self, servers):
        while True:
            listed = await self._call(self._space.call, "GET", "pods", labelSelector="app=llm")
            for pod in (each["metadata"] for each in listed["items"]):
                if pod["name"] not in self._stops:
                    self._stops[pod["name"]] = trio.Event()
                    servers.start_soon(self._run_pod, pod, f"127.0.0.{len(self._stops)}")
                if "deletionTimestamp" in pod:
                    self._stops[pod["name"]].set()
            await trio.sleep(0.1)

    async def _run_pod(self, pod, address):
        async def answer(exchange):
            await exchange.receive_chunk()
            await trio.sleep(0.2)
            await exchange.respond(200, [], version.encode())

        space, name, version = self._space, pod["name"], pod["labels"]["trio-longpoll/version"]
        binding = {"metadata": {"name": name}, "target": {"name": "node"}}
        await self._call(space.call, "POST", f"pods/{name}/binding", binding)
        async with open_http_server(answer, address, self._port, ServerSettings(grace=30)):
            await self._call(space.set_status, name, address)
            self.running.value = self.running.value | {name: version}
            await self._stops[name].wait()
            await trio.sleep(2)  # Its preStop.
        await self._call(space.call, "DELETE", f"pods/{name}", gracePeriodSeconds=0)
        self.running.value = {pod: it for pod, it in self.running.value.items() if pod != name}


async def test_under_load_a_rolling_update_and_a_restart_of_the_api_server_fail_no_request(space):
    """One gateway is the guide's of step 2, and the other that of step 3."""

    async def keep_calling(url):
        while True:
            response = await http.post(url, content=b"{}")
            assert response.status_code == 200, response.text
            last_versions[url].value = [*last_versions[url].value[-20:], response.text]

    async def roll_out(version):
        template = {"metadata": {"labels": {"trio-longpoll/version": version}}}
        space.call("PATCH", "deployments/llm", {"spec": {"template": template}}, "apps/v1")
        await kubelet.running.wait_value(lambda pods: list(pods.values()) == [version] * 3)
        for each in last_versions.values():
            await each.wait_value(lambda versions: set(versions) == {version})

    @asynccontextmanager
    async def running_pods():
        with space.cluster.run_controllers():
            async with open_hidden_nursery() as polling:
                polling.start_soon(kubelet.run, nursery)
                yield

    async def start(name, **flags):
        return await enter(open_command(*command_of(name, **flags), env=os.environ | secrets))

    secrets = {"TRIO_LONGPOLL_API_KEY": "key", "TRIO_LONGPOLL_TOKEN": "token"}
    kubelet, here = Kubelet(space, port := free_port()), {"bind": "127.0.0.1", "port": 0}
    deployment = space.call("GET", "deployments/llm", api="apps/v1")
    deployment["spec"]["template"]["spec"]["containers"][0]["ports"][0]["containerPort"] = port
    space.call("PUT", "deployments/llm", deployment, "apps/v1")
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        state = await (await start("state", etcd=space.cluster.etcd.url, **here)).read_line()
        await start("llm-discovery", url=state)
        here["drain-delay"] = 0
        gateways = [
            await start("gateway", **here),
            await start("gateway", replica=None, url=state, **here),
        ]
        last_versions = {await each.read_line(): AsyncValue([]) for each in gateways}
        client = await enter(open_client(state, token="token"))
        troubles = await enter(open_view(client, prefixes=["_services/llm/"]))
        http = await enter(httpx.AsyncClient(headers={"authorization": "Bearer key"}, timeout=60))
        nursery = await enter(open_hidden_nursery())
        async with running_pods():
            await kubelet.running.wait_value(lambda pods: len(pods) == 3)
            for url in [*last_versions] * 10:
                nursery.start_soon(keep_calling, url)
            await roll_out("v2")

        space.cluster.kill()
        await troubles.wait_value(bool)
        await trio.to_thread.run_sync(space.cluster.start)
        await troubles.wait_value({})
        await read_log_until(gateways[0], "replicas kept: 3", "can be read again")

        async with running_pods():
            await roll_out("v3")
