"""A real Kubernetes API server on loopback, with no kubelet. Every call blocks."""

import json
import secrets
import ssl
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx
import trustme

from .etcd import run_etcd
from .programs import free_port, require


class Kubernetes:
    def __init__(self, directory, etcd):
        self.directory, self.etcd, self.port = directory, etcd, free_port()
        self.url, self.admin_token = f"https://127.0.0.1:{self.port}", secrets.token_hex()
        self.authority = directory / "ca.crt"
        (authority := trustme.CA()).cert_pem.write_to_path(self.authority)
        identity = authority.issue_cert("127.0.0.1")
        identity.private_key_and_cert_chain_pem.write_to_path(directory / "tls.pem")
        trustme.CA(key_type=trustme.KeyType.RSA).private_key_pem.write_to_path(directory / "rsa")
        (directory / "tokens").write_text(f"{self.admin_token},admin,1,system:masters\n")
        self.http = httpx.Client(
            base_url=self.url,
            headers={"authorization": f"Bearer {self.admin_token}"},
            verify=ssl.create_default_context(cafile=self.authority),
            trust_env=False,
            timeout=60,
        )
        self.process = None

    def start(self):
        self.process = self._run(
            "kube-apiserver",
            f"--etcd-servers={self.etcd.url}",
            f"--secure-port={self.port}",
            f"--service-account-issuer={self.url}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--tls-cert-file=tls.pem",
            "--tls-private-key-file=tls.pem",
            "--token-auth-file=tokens",
            "--authorization-mode=RBAC",
            "--service-account-key-file=rsa",
            "--service-account-signing-key-file=rsa",
            "--service-cluster-ip-range=198.51.100.0/24",
            "--disable-admission-plugins=ServiceAccount",
        )
        deadline = time.monotonic() + 120
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if self.http.get("/readyz").is_success:
                    return
            time.sleep(0.1)
        log = (self.directory / "kube-apiserver.log").read_text()
        raise RuntimeError(f"kube-apiserver did not start:\n{log[-2000:]}")

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    @contextmanager
    def run_controllers(self):
        """Have Deployments make and delete their Pods, for the length of a block."""
        with self._run(
            "kube-controller-manager",
            f"--kubeconfig={self.write_kubeconfig(token=self.admin_token)}",
            "--controllers=deployment,replicaset",
            "--leader-elect=false",
            "--secure-port=0",
        ) as process:
            try:
                yield
            finally:
                process.kill()

    def _run(self, program, *flags):
        with (self.directory / f"{program}.log").open("ab") as log:
            command = [require(program), *flags]
            return subprocess.Popen(command, cwd=self.directory, stdout=log, stderr=log)

    def write_kubeconfig(self, namespace="default", **user):
        cluster = {"server": self.url, "certificate-authority": str(self.authority)}
        context = {"cluster": "it", "user": "it", "namespace": namespace}
        parts = {"cluster": cluster, "context": context, "user": user}
        config = {f"{kind}s": [{"name": "it", kind: part}] for kind, part in parts.items()}
        path = self.directory / f"kubeconfig-{secrets.token_hex(4)}"
        path.write_text(json.dumps({"current-context": "it", **config}))
        return path

    def call(self, method, path, body=None, **query):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        query["fieldValidation"] = "Strict"
        reply = self.http.request(
            method, path, json=body, params=query, headers={"content-type": kind}
        )
        assert reply.is_success, reply.text
        return reply.json()


class Namespace:
    """A new namespace, as its administrator sees it."""

    def __init__(self, cluster):
        self.cluster, self.name = cluster, f"n{secrets.token_hex(4)}"
        cluster.call("POST", "/api/v1/namespaces", {"metadata": {"name": self.name}})

    def call(self, method, path, body=None, api="v1", **query):
        root = "api" if api == "v1" else "apis"
        path = f"/{root}/{api}/namespaces/{self.name}/{path}"
        return self.cluster.call(method, path, body, **query)

    def create(self, manifest):
        return self.call("POST", f"{manifest['kind'].lower()}s", manifest, manifest["apiVersion"])

    def token_of(self, account):
        return self.call("POST", f"serviceaccounts/{account}/token", {})["status"]["token"]

    def add_pod(self, name, address, ports=(), **metadata):
        """Add a ready Pod. It is on a node, so that deleting it leaves it terminating."""
        container = {"name": "server", "image": "none", "ports": list(ports)}
        metadata = {"name": name, "labels": {"app": "llm"}, **metadata}
        spec = {"nodeName": "node", "containers": [container]}
        self.call("POST", "pods", {"metadata": metadata, "spec": spec})
        self.set_status(name, address)

    def set_status(self, pod, address, ready=True):
        conditions = [{"type": "Ready", "status": str(ready)}]
        status = {"phase": "Running", "podIP": address, "conditions": conditions}
        self.call("PATCH", f"pods/{pod}/status", {"status": status})


@contextmanager
def run_kubernetes(directory):
    require("kube-apiserver")
    with run_etcd(directory) as etcd:
        cluster = Kubernetes(directory, etcd)
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.kill()
            cluster.http.close()
