"""Which figures docs/performance.md shows, and writing them into it.

``python -m tests.benchmarks.page`` writes the page anew from the published results.
"""

import json
import re
from statistics import median
from typing import NamedTuple

from .processes import ROOT
from .tables import TIMES, number, with_spread

PATH = ROOT / "docs" / "performance.md"

#: A part of the page that is written from results: a section's table, or the list of runs.
PART = re.compile(r"(<!-- results: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


class Row(NamedTuple):
    benchmark: str
    label: str
    measure: str
    subject: str
    #: The subjects that are shown beside it. Each one that is ahead is named again.
    peers: tuple = ()
    #: More subjects, which are no rivals: floors, and our own other settings.
    others: tuple = ()
    better: object = min


# One row a line is easier to read than what the formatter would make of it.
# fmt: off
# ruff: noqa: E501, RUF001
STREAM, OPENAI = "ours, streaming", "ours, --openai"
BUSES = "NATS", "etcd", "Ray actor"
RAYS = "Ray Serve", "Ray Serve, tuned"
PROXIES = "vllm-router", "HAProxy"
CACHES = "vllm-router, cache_aware", "the same, tuned"
ON_SQLITE, ON_ETCD = "ours on SQLite, no HTTP", "ours on etcd, no HTTP"
QUEUE = ("the best fixed queue limit at 2×",)
SECTIONS = {
    "process": [
        Row("delivery", "one listener", "1 × 1", "ours", ("Ray's host",), ("bare channel",)),
        Row("delivery", "each of 100 listeners of 100 keys", "100 × 100", "ours", ("Ray's host",), ("bare channel",)),
        Row("batching", "1,000 keys to 1,000 listeners", "publish to 1,000 listeners", "1,000 keys", (), ("1 key",)),
        Row("independence", "a listener of 10,000 keys", "by keys watched", "listener of 10,000", (), ("listener of 1 key",)),
    ],
    "network": [
        Row("latency", "a change to one stream", "p50", STREAM, BUSES, ("ours on SQLite",)),
        Row("fanout", "to 1,000 streams", "p50", STREAM, BUSES, ("ours on SQLite", "ours, TLS", "floor")),
        Row("fanout", "to 1,000 long polls, the slowest", "p99", "ours, long polls", ("etcd",)),
        Row("fanout", "memory for a stream", "a further stream", STREAM, BUSES, ("ours, TLS",)),
        Row("connections", "a change to 10,000 streams", "p50", STREAM, BUSES, ("ours, TLS", "floor")),
        Row("connections", "CPU to accept them", "CPU to accept all", STREAM, BUSES, ("ours, TLS", "floor")),
        Row("idle", "10,000 idle streams", "CPU", STREAM, (), ("floor",)),
    ],
    "large": [
        Row("keys", "publishing 100,000 keys", "publishing all", "ours, 100,000 keys"),
        Row("keys", "their memory", "memory added", "ours, 100,000 keys"),
        Row("keys", "a first sync of them", "first sync", "ours, 100,000 keys"),
        Row("herd", "the server's CPU for 100 first syncs", "server CPU", "100 clients", (), ("one client",)),
        Row("stalls", "the longest wait behind 250,000 keys", "wait behind the publish", "the most keys", (), ("lists of digits", "deep objects")),
        Row("startup", "opening a file of 100,000 keys", "start-up", "100,000 keys"),
        Row("durable", "one writer over HTTP, on SQLite", "1 writer", "ours on SQLite", ("etcd",), (), max),
        Row("durable", "100 writers over HTTP, on SQLite", "100 writers", "ours on SQLite", ("etcd",), ("ours on SQLite, no history",), max),
        Row("durable", "one writer on `open_sqlite`", "1 writer", ON_SQLITE, (), (f"{ON_SQLITE}, no history",)),
        Row("durable", "100 writers on `open_sqlite`", "100 writers", ON_SQLITE, (), (f"{ON_SQLITE}, no history",)),
        Row("durable", "100 writers on `open_etcd`", "100 writers", ON_ETCD, (), (f"{ON_ETCD}, no history",)),
        Row("durable", "the file after a million publishes", "the SQLite file and its log", "after 1,000,000 publishes", (), ("after 100,000 publishes",)),
    ],
    "routing": [
        Row("choosing", "with a key, among 1,000 replicas", "key", "among 1,000", (), ("among 10",)),
        Row("replicas", "a call among 10,000 replicas", "a call", "10,000 replicas", (), ("10 replicas",)),
        Row("calls", "50 callers over HTTP", "50 at a time", "ours", RAYS, ("no router",), max),
        Row("calls", "one caller over HTTP", "one at a time, p50", "ours", RAYS, ("no router",)),
        Row("faces", "50 asyncio callers", "50 at a time", "aio", (), ("trio", "blocking")),
        Row("reports", "the server's CPU for 100 routers' reports", "CPU", "ours on SQLite", (), ("ours, with the live page open",)),
        Row("pods", "a change among 1,000 Pods reaches a router", "from the request", "1,000 Pods", (), ("10 Pods",)),
    ],
    "overload": [
        Row("tail", "p99 with one slow replica", "p99", "ours", ("HAProxy leastconn",)),
        Row("hung", "calls lost to a hung replica", "100 a second: lost", "ours", ("HAProxy leastconn",), ("ours, idempotent", "HAProxy, retrying")),
        Row("overload", "answered at 5×, with deadlines", "at 5×", "ours", ("HAProxy leastconn",), (), max),
        Row("impatience", "answered at 1.2×, on gunicorn", "gunicorn at 1.2×", "ours", ("HAProxy, tuned",), ("ours, capacity stated",), max),
        Row("impatience", "answered at 5×, on gunicorn", "gunicorn at 5×", "ours", ("HAProxy, tuned",), ("ours, capacity stated",), max),
        Row("impatience", "answered at 5×, on uvicorn", "uvicorn at 5×", "ours", ("HAProxy, tuned",), ("ours, capacity stated",), max),
        Row("spike", "recovery from a spike", "recovery", "ours", ("HAProxy, tuned",)),
        Row("neighbours", "a quiet tenant's added p99, once settled", "p99 above usual", "a quiet tenant", (), ("a quiet model",)),
        Row("neighbours", "the same, from the flood's start", "from the flood's start", "a quiet tenant", (), ("a quiet model",)),
    ],
    "gateway": [
        Row("proxying", "small requests", "small", "ours", PROXIES, (), max),
        Row("proxying", "chat requests", "chat", "ours", PROXIES, (), max),
        Row("proxying", "small requests, no two heads alike", "no two heads alike", "ours", PROXIES, (), max),
        Row("proxying", "small requests over TLS", "TLS", "ours", ("HAProxy",), (), max),
        Row("proxying", "chat requests of 100 kB", "100 kB chat", "ours", PROXIES, (), max),
        Row("proxying", "a connection for each request", "a connection each", "ours", PROXIES, (), max),
        Row("ingress", "requests to Python replicas", "requests", "ours", ("HAProxy", "Ray Serve, HAProxy ingress", "Ray Serve, Python proxy"), (), max),
        Row("tokens", "tokens", "tokens", OPENAI, PROXIES, (), max),
        Row("tokens", "a token's delay, p99", "delay, p99", OPENAI, PROXIES, ("no proxy",)),
        Row("tokens", "memory for 1,000 streams", "memory for 1,000 streams", OPENAI, PROXIES),
        Row("caching", "prefix cache hits", "cache hits", OPENAI, CACHES, (), max),
        Row("caching", "the first token, p99", "first token, p99", OPENAI, CACHES),
        Row("gateways", "hits through two gateways, for chats", "chats", "two gateways", (), ("one gateway",)),
        Row("gateways", "the same, for plain prompts", "prompts", "two gateways", (), ("one gateway",)),
        Row("engines", "cached tokens on llama.cpp", "cached tokens", OPENAI, CACHES[:1], (), max),
        Row("engines", "the first token, p50", "first token, p50", OPENAI, CACHES[:1]),
        Row("engines", "the first token, p90", "first token, p90", OPENAI, CACHES[:1]),
    ],
    "simulations": [
        Row("policies", "p99 with a tenth of 100 replicas slow", "a tenth of 100 slow", "ours", (), ("PeakEWMA", "RoundRobin", "ConsistentHash")),
        Row("policies", "p99 with one of four slow", "one of four slow", "ours", ("least connections",), ("PeakEWMA",)),
        Row("leaving", "capacity answered at 2×", "at 2×", "not stated", (), ("capacity stated", "servers that shed")),
        Row("leaving", "the same, with mixed costs", "at 2×", "mixed costs"),
        Row("leaving", "at 5×, through four routers", "at 5×", "four routers"),
        Row("stopping", "streams answered when a fifth press Stop", "streams, with Stop", "ours", ("a plain queue",), (), max),
        Row("shedding", "useful slot time at 2×, mixed deadlines", "mixed deadlines", "ours at 2×", QUEUE, (), max),
        Row("shedding", "the same, with two-humped times", "two-humped", "ours at 2×", QUEUE, (), max),
        Row("shedding", "that, counted in calls answered", "two-humped, of all calls", "ours at 2×", QUEUE, (), max),
        Row("priority", "urgent calls answered at 2×", "answered in time, two-humped", "ours", (), ("with no priority",)),
        Row("hedging", "p99.9 with hedging", "p99.9", "ours", (), ("with no hedge",)),
        Row("silence", "calls lost to a hung replica", "200 a second", "ours", (), ("ours, idempotent with attempt_timeout",)),
        Row("sharing", "the worst wait among 20 routers", "worst wait", "ours, slots on 8"),
    ],
}
# fmt: on


def cells(row, results):
    measure = results.get(row.benchmark, {"measures": {}})["measures"].get(row.measure)
    if measure is None or row.subject not in measure["samples"]:
        return ["not measured", "", ""]
    medians = {subject: median(each) for subject, each in measure["samples"].items()}
    ours = medians[row.subject]
    beside = [
        f"{each.removeprefix(f'{row.subject}, ')}: {number(medians[each])}"
        for each in (*row.peers, *row.others)
        if each in medians
    ]
    ahead = []
    for peer in filter(medians.__contains__, row.peers):
        low, high = sorted([ours, medians[peer]])
        if row.better(ours, medians[peer]) != ours and (not low or high / low >= 1.005):
            ahead.append(f"{peer} by {number(high / low)}{TIMES}" if low else peer)
    figure = f"{with_spread(measure['samples'][row.subject])} {measure['unit']}"
    return [figure, "; ".join(beside), "; ".join(ahead)]


def section(rows, results):
    lines = [["Benchmark", "Measures", "Ours", "Beside", "Ahead of us"], ["---"] * 5]
    lines += [[f"`{row.benchmark}`", row.label, *cells(row, results)] for row in rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def runs(results):
    """When and on what the benchmarks were run, since each can be run again alone."""
    names, versions = {}, {}
    for name, each in sorted(results.items(), key=lambda item: item[1]["date"]):
        names.setdefault((each["date"], each["commit"], each["hardware"]), []).append(f"`{name}`")
        versions |= each["versions"]
    lines = [f"- {', '.join(run)}: {', '.join(each)}.\n" for run, each in names.items()]
    return "".join(lines) + f"\n{', '.join(map(' '.join, versions.items()))}.\n"


def filled(text, results):
    def fill(match):
        start, name, end = match.groups()
        body = runs(results) if name == "runs" else section(SECTIONS[name], results)
        return f"{start}\n{body}\n{end}"

    return PART.sub(fill, text)


def write(path, results):
    path.write_text(filled(path.read_text("utf-8"), results), "utf-8")


if __name__ == "__main__":
    write(PATH, json.loads(PATH.with_suffix(".json").read_bytes()))
