"""The benchmarks still run, and their checks can fail. Nothing here asserts a timing."""

import json
import math
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import nullcontext
from functools import partial

import pytest
import trio

from tests.support.soak import SOAK
from trio_longpoll import Limits

from . import crowd, dialects, isolation, large_work, page, report, servers, tables
from .__main__ import BENCHMARKS, parse
from .processes import ROOT, cpu_seconds, open_worker
from .programs import calling
from .run import Run
from .timing import Tally, percentile, value_of

#: The others start many processes, so their tiny runs are left to the soak.
QUICK = ["delivery", "fanout", "durable", "choosing", "calls", "proxying", "leaving", "shedding"]


@pytest.mark.parametrize("name", BENCHMARKS if SOAK else QUICK)
def test_a_benchmark_gives_figures_with_no_peer(name):
    run = Run(tiny=True)
    BENCHMARKS[name](run)

    result = run.results()
    assert result["measures"]
    for measure in result["measures"].values():
        for [sample] in measure["samples"].values():
            assert math.isfinite(sample)
    for target in result["targets"]:
        assert target["subject"] in result["measures"][target["measure"]]["samples"]


def test_the_command_merges_results_and_prints_tables(tmp_path):
    (path := tmp_path / "results.json").write_text(json.dumps({"earlier": {"date": "2000-01-01"}}))
    command = [sys.executable, "-m", "tests.benchmarks", "batching", "--tiny", "--no-peers"]
    command += ["--repeat", "2", "--out", path]
    output = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout

    text = path.read_text("utf-8")
    results = json.loads(text)
    assert list(results) == ["earlier", "batching"]
    assert results["batching"]["measures"]["wake-ups"]["samples"]["10 keys"] == [1, 1]
    assert results["batching"]["versions"]["trio"] == trio.__version__
    assert str(ROOT) not in text and str(tmp_path) not in text
    assert tables.of_benchmark(results["batching"]).encode() in output
    assert results["earlier"] == {"date": "2000-01-01"}


def test_the_docs_show_every_benchmark_with_its_method_and_its_published_figures():
    text = page.PATH.read_text("utf-8")
    assert {row.benchmark for rows in page.SECTIONS.values() for row in rows} == set(BENCHMARKS)
    assert set(re.findall(r"^- `(\w+)`", text, re.MULTILINE)) == set(BENCHMARKS)
    assert page.filled(text, json.loads(page.PATH.with_suffix(".json").read_bytes())) == text


def test_publishing_one_benchmark_leaves_the_others_and_says_which_peer_is_ahead(tmp_path):
    def publish(name, commit, **values):
        run = Run()
        for subject, value in values.items():
            run.record("p50", "ms", servers.STREAM if subject == "ours" else subject, value)
        result = {**report.describe(BENCHMARKS[name], run), "commit": commit}
        page.write(path, report.save(tmp_path / "page.json", name, result))
        return path.read_text("utf-8")

    path = tmp_path / "page.md"
    parts = (
        f"On {name}.\n<!-- results: {name} -->\n<!-- end -->\n" for name in ("network", "runs")
    )
    path.write_text("".join(parts))
    publish("latency", "commit-a", ours=111, NATS=222)
    publish("fanout", "commit-a", ours=123)
    text = publish("fanout", "commit-b", ours=300, NATS=150, etcd=900)

    assert "| 111 ms | NATS: 222 |  |" in text and "123" not in text
    assert f"| 300 ms | NATS: 150; etcd: 900 | NATS by 2{tables.TIMES} |" in text
    assert "| not measured |" in text
    assert re.search(r"commit-a.*`latency`.*\n.*commit-b.*`fanout`", text)
    assert re.findall(r"^On (\w+)\.$", text, re.MULTILINE) == ["network", "runs"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["fan"], "no benchmark is named 'fan'"),
        (["--tiny", "--publish"], "do not go into the docs"),
        (["--repeat", "0"], "at least 1"),
        (["--tiny", "--out", str(ROOT / "docs" / "performance.json")], "do not go into the docs"),
    ],
)
def test_bad_arguments_are_refused(words, message, capsys):
    with pytest.raises(SystemExit):
        parse(words)
    assert message in capsys.readouterr().err


def test_a_target_is_met_missed_or_not_measured():
    run = Run()
    for ours, theirs in [(3, 2), (100, 1), (2, 2)]:
        run.record("time", "ms", "ours", ours)
        run.record("time", "ms", "theirs", theirs)
    run.target("time", "ours", "theirs", at_most=1.5)
    run.target("time", "ours", "theirs", at_least=2)
    run.target("time", "ours", at_most=2)
    run.target("time", "ours", "absent", at_most=1)
    run.target("time", "ours", "theirs")

    found = [(each["value"], each["met"]) for each in run.results()["targets"]]
    assert found == [(1.5, True), (1.5, False), (3, False), (None, None), (1.5, None)]
    assert "3 (2 to 100)" in tables.figures(run.results())
    assert tables.targets(run.results()).count("MISSED") == 2


def test_repeats_are_interleaved():
    assert "".join(Run().turns("abc", 3)) == "abcbcacab"


def test_percentiles_are_by_nearest_rank():
    assert [percentile(range(200, 0, -1), percent) for percent in (50, 99)] == [100, 198]


def test_a_listener_with_an_old_value_fails_the_benchmark():
    tally = Tally(2, trio.Event)
    tally.expect("new")
    with pytest.raises(RuntimeError, match="'old'"):
        tally.receive("old")


def test_connections_that_miss_a_change_fail_the_benchmark(monkeypatch):
    class WrongKey(dialects.Stream):
        def publish(self, key, value):
            return super().publish("other", value)

    with open_worker("server") as server:  # noqa: SIM117
        with crowd.open_crowd(server.ready["port"], WrongKey(), 3) as listeners:
            monkeypatch.setattr(crowd, "PATIENCE", 0.01)
            with pytest.raises(TimeoutError, match="3 connections never got"):
                listeners.deliver(value_of(1))


def test_a_message_is_timed_by_its_arrival_and_not_by_its_reading():
    with socket.create_server(("127.0.0.1", 0)) as server:  # noqa: SIM117
        with socket.create_connection(server.getsockname()) as sock, server.accept()[0] as peer:
            link = crowd.Link(sock)
            deadline = time.monotonic() + 60
            while time.monotonic() < deadline:  # The kernel takes a moment to start stamping.
                sent = time.time_ns()
                peer.sendall(b"x")
                sock.recv(1, socket.MSG_PEEK)
                unread = time.time_ns()
                link.receive()
                if link.arrived <= unread:
                    break
            assert sent <= link.arrived <= unread


def test_the_processor_time_is_that_of_the_process_named():
    assert time.process_time() <= cpu_seconds(os.getpid()) <= time.process_time()


def test_the_largest_publishes_fill_the_limits_and_stay_within_them():
    limits = Limits(max_keys=100, max_request_bytes=80_000, max_value_bytes=20_000)
    for shape, values in large_work.largest_values(limits).items():
        body = large_work.publish_of(values).partition(b"\r\n\r\n")[2]
        assert len(json.loads(body)["set"]) == len(values)
        assert max(map(len, values)) <= limits.max_value_bytes
        share = 0.46 if shape == "two lists of pairs" else 0.95
        assert share < len(body) / limits.max_request_bytes <= 1, shape


def test_a_herd_that_gets_too_few_keys_fails_the_benchmark(monkeypatch):
    monkeypatch.setattr(large_work, "PATIENCE", 0.01)
    with servers.open_subject(Run(), servers.STREAM) as server:  # noqa: SIM117
        with pytest.raises(TimeoutError, match="2 clients of 2 never synced"):
            large_work.sync_lean_clients(server.port, 2, keys=100)


@pytest.mark.parametrize(("seconds", "lost"), [(0.9, 0), (1.1, 50)])
async def test_an_answer_after_the_deadline_counts_as_lost(
    seconds, lost, autojump_clock, monkeypatch
):
    monkeypatch.setattr(calling, "reach", lambda: nullcontext([partial(trio.sleep, seconds)]))
    at_random = await calling.offer_load({}, rate=10, patience=1, seed=0, calls=50)
    in_turn = await calling.call_in_turn({}, patience=1, calls=50, seconds=100)
    assert (at_random["made"], at_random["lost"]) == (50, lost)
    assert in_turn == {"made": 50, "lost": lost}


async def test_open_loop_latency_counts_from_when_a_call_was_due(autojump_clock):
    class Stalling:
        """Its first call holds up the whole process, load generator included."""

        stall = 100

        async def __aenter__(self):
            return [self.echo]

        async def __aexit__(self, *_):
            pass

        async def echo(self):
            autojump_clock.jump(self.stall)
            self.stall = 0

    assert min(await calling.open_loop(Stalling(), rate=10, seconds=5, seed=0)) > 90


def test_ray_is_refused_where_there_is_more_than_loopback(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo")])
    with pytest.raises(SystemExit, match="report its use"):
        isolation.require_isolation()

    (tmp_path / isolation.BOOTSTRAP).touch()
    isolation.require_isolation()

    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    with pytest.raises(SystemExit, match="eth0"):
        isolation.require_isolation()
