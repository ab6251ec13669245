"""The benchmarks still run, and their checks can fail. Nothing here asserts a timing."""

import json
import math
import re
import socket
import subprocess
import sys

import pytest
import trio

from . import dialects, isolation, lean, routing, tables
from .__main__ import BENCHMARKS, parse
from .processes import ROOT, open_worker
from .run import Run
from .timing import Tally, percentile, value_of


@pytest.mark.parametrize("name", BENCHMARKS)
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


def test_the_command_merges_results_and_makes_tables_and_charts(tmp_path):
    (tmp_path / "results.json").write_text(
        json.dumps({"earlier": {"date": "2000-01-01", "hardware": "other", "versions": {}}})
    )
    command = [sys.executable, "-m", "tests.benchmarks", "batching", "--tiny", "--no-peers"]
    command += ["--repeat", "2", "--out", tmp_path]
    output = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout

    text = (tmp_path / "results.json").read_text("utf-8")
    results = json.loads(text)
    assert list(results) == ["earlier", "batching"]
    assert results["batching"]["measures"]["wake-ups"]["samples"]["10 keys"] == [1, 1]
    assert results["batching"]["versions"]["trio"] == trio.__version__
    assert str(ROOT) not in text and str(tmp_path) not in text
    assert (tmp_path / "batching.inc").read_bytes() in output
    assert "2000-01-01" in (tmp_path / "conditions.inc").read_text("utf-8")
    assert "wake-ups" in (tmp_path / "batching.svg").read_text("utf-8")


def test_the_docs_show_every_benchmark():
    page = (ROOT / "docs" / "performance.md").read_text("utf-8")
    assert set(re.findall(r"performance/(\w+)\.inc", page)) == {*BENCHMARKS, "conditions"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["fan"], "no benchmark is named 'fan'"),
        (["--repeat", "0"], "at least 1"),
        (["--tiny", "--out", str(ROOT / "docs" / "performance")], "do not go into the docs"),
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

    found = [(each["value"], each["met"]) for each in run.results()["targets"]]
    assert found == [(1.5, True), (1.5, False), (3, False), (None, None)]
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
        with lean.open_crowd(server.ready["port"], WrongKey(), 3) as crowd:
            monkeypatch.setattr(lean, "PATIENCE", 0.01)
            with pytest.raises(TimeoutError, match="3 connections never got"):
                crowd.deliver(value_of(1))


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

    assert min(await routing.open_loop(Stalling(), rate=10, seconds=5, seed=0)) > 90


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
