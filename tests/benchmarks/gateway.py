"""The gateway beside other proxies."""

from ..support.programs import require
from .isolation import run_job, run_ray
from .peers import version_of
from .run import OURS

VLLM, HAPROXY, DIRECT = "vllm-router", "HAProxy", "no proxy"
CACHE_AWARE, CACHE_TUNED = "vllm-router, cache_aware", "the same, tuned"
OPENAI = "ours, --openai"
ONE, TWO = "one gateway", "two gateways"
RAY_INGRESSES = {"Ray Serve, Python proxy": "0", "Ray Serve, HAProxy ingress": "1"}


def through(run, subject, job, **arguments):
    """Run a workload. If vllm-router takes part, every subject is isolated as it must be."""
    kind, flags = {
        OURS: ("ours", []),
        OPENAI: ("ours", ["--openai"]),
        VLLM: ("vllm", ["--policy=round_robin"]),  # Its cheapest.
        CACHE_AWARE: ("vllm", []),
        CACHE_TUNED: ("vllm", ["--balance-abs-threshold=4"]),
        HAPROXY: ("haproxy", []),
        DIRECT: ("none", []),
    }[subject]
    proxy = {"kind": kind, "program": run.peers.get(kind), "flags": flags}
    if kind == "haproxy":
        run.versions["HAProxy"] = version_of(run.peers["haproxy"], "-v")
    arguments = {"proxy": proxy, **arguments}
    return run_job("proxy_jobs", job, arguments, isolated="vllm" in run.peers)["result"]


def proxying(run):
    """Requests through the gateway to nginx, for a second of CPU"""
    load = {"wrk": require("wrk"), "nginx": require("nginx"), "seconds": run.size(2, 0)}
    workloads = [
        ("small", OURS, {}, 1.5),
        ("chat", OPENAI, {"chat_size": 0}, 1.2),
        ("no two heads alike", OURS, {"varies": True}, None),
        ("100 kB chat", OPENAI, {"chat_size": 100_000}, None),
        ("a connection each", OURS, {"reconnects": True}, None),
        ("TLS", OURS, {"tls": True}, None),
    ]
    for measure, ours, workload, target in run.size(workloads, workloads[:1]):
        rust = [] if "tls" in workload else run.present(vllm=VLLM)  # It has no option for TLS.
        for subject in run.turns([ours, *rust, *run.present(haproxy=HAPROXY)], 3):
            rate = through(run, subject, "to_nginx", **load, **workload)
            run.record(measure, "a CPU second", OURS if subject == ours else subject, rate)
        if "tls" not in workload:
            run.target(measure, OURS, VLLM, at_least=target)
        run.target(measure, OURS, HAPROXY)


def ingress(run):
    """Small POSTs through the gateway to two Python replicas"""
    load, measure = {"wrk": require("wrk"), "seconds": run.size(3, 0)}, "requests"
    for subject in run.turns([OURS, *run.present(haproxy=HAPROXY)], 3):
        run.record(measure, "a second", subject, through(run, subject, "to_python", **load))
    for subject, with_haproxy in RAY_INGRESSES.items() if "ray" in run.peers else ():
        variables = {"RAY_SERVE_ENABLE_HA_PROXY": with_haproxy}
        for rate in run_ray(run, "ingress", variables, repeats=run.repeats(3), **load):
            run.record(measure, "a second", subject, rate)
    for subject in RAY_INGRESSES:
        run.target(measure, OURS, subject, at_least=1)


def tokens(run):
    """Token streams through the gateway"""
    proxies = [OPENAI, *run.present(vllm=VLLM, haproxy=HAPROXY)]
    size = {"streams": run.size(500, 5), "rate": 50, "seconds": run.size(3, 0.2)}
    for subject in run.turns([*proxies, *run.size([DIRECT], [])], 3):
        result = through(run, subject, "tokens", **size)
        if subject != DIRECT:
            run.record("tokens", "a CPU second", subject, result["rate"])
        for share in "p50", "p99":
            run.record(f"delay, {share}", "ms", subject, result[share] * 1e3)
    size = {"streams": run.size(1000, 5), "rate": 5, "seconds": run.size(2, 0.5)}
    for subject in run.turns(proxies, 1):
        memory = through(run, subject, "tokens", **size)["memory"]
        run.record("memory for 1,000 streams", "MB", subject, memory / 1e6)
    run.target("tokens", OPENAI, VLLM, at_least=1)
    run.target("tokens", OPENAI, HAPROXY)
    run.target("delay, p99", OPENAI, VLLM, at_most=1.5)
    run.target("memory for 1,000 streams", OPENAI, VLLM, at_most=1 / 3)


def caching(run):
    """Conversations on four engines with a bounded prefix cache"""
    subjects = [OPENAI, *run.present(vllm=CACHE_AWARE), *run.present(vllm=CACHE_TUNED)]
    for turn, subject in enumerate(run.turns(subjects, 2)):
        seed = 101 + turn // len(subjects)
        result = through(run, subject, "conversations", seconds=run.size(12, 0.5), seed=seed)
        run.record("cache hits", "%", subject, 100 * result["hits"])
        for share in "p50", "p99":
            run.record(f"first token, {share}", "ms", subject, result[share] * 1e3)
    for peer in CACHE_AWARE, CACHE_TUNED:
        run.target("cache hits", OPENAI, peer, at_least=1)
        run.target("first token, p99", OPENAI, peer, at_most=1)


def gateways(run):
    """The same conversations through two gateways that share nothing"""
    for measure, as_chats in ("chats", True), ("prompts", False):
        for turn, subject in enumerate(run.turns([ONE, TWO], 1)):
            work = {"seconds": run.size(12, 0.5), "seed": 101 + turn // 2, "as_chats": as_chats}
            result = through(run, OPENAI, "conversations", gateways=1 + (subject == TWO), **work)
            run.record(measure, "%", subject, 100 * result["hits"])
        run.target(measure, TWO, ONE, at_least=0.9)


def engines(run):
    """Conversations on three llama.cpp servers"""
    subjects = [OPENAI, *run.present(vllm=CACHE_AWARE)]
    work = {
        "program": require("llama-server"),
        "seconds": run.size(16, 1),
        "width": run.size(256, 64),
    }
    for turn, subject in enumerate(run.turns(subjects, 6)):
        result = through(
            run, subject, "real_conversations", seed=101 + turn // len(subjects), **work
        )
        run.record("cached tokens", "%", subject, 100 * result["hits"])
        for share in "p50", "p90":
            run.record(f"first token, {share}", "ms", subject, result[share] * 1e3)
    run.target("cached tokens", OPENAI, CACHE_AWARE, at_least=1)
    for share in "p50", "p90":
        run.target(f"first token, {share}", OPENAI, CACHE_AWARE, at_most=1)
