"""Run the benchmarks. docs/performance.md has their methods."""

import argparse
import os
import signal
import sys
import time
import traceback
from pathlib import Path

from . import (
    discovery,
    faces,
    fan_out,
    gateway,
    in_process,
    large_work,
    ordinary,
    overload,
    page,
    peers,
    report,
    reporting,
    routing,
    scale,
    simulated,
    storage,
    tables,
)
from .processes import ROOT
from .run import Run

BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        in_process.delivery,
        in_process.batching,
        in_process.independence,
        fan_out.fanout,
        fan_out.latency,
        scale.connections,
        scale.idle,
        scale.keys,
        large_work.stalls,
        large_work.herd,
        storage.durable,
        storage.startup,
        routing.overhead,
        routing.choosing,
        routing.calls,
        faces.faces,
        routing.replicas,
        routing.tail,
        ordinary.impatience,
        ordinary.spike,
        ordinary.neighbours,
        overload.overload,
        overload.hung,
        gateway.proxying,
        gateway.ingress,
        gateway.tokens,
        gateway.caching,
        gateway.gateways,
        gateway.engines,
        reporting.reports,
        discovery.pods,
        simulated.policies,
        simulated.leaving,
        simulated.stopping,
        simulated.shedding,
        simulated.priority,
        simulated.hedging,
        simulated.silence,
        simulated.sharing,
    )
}


def parse(words):
    parser = argparse.ArgumentParser(
        prog="python -m tests.benchmarks",
        description=__doc__,
        epilog="\n".join(f"  {name:14}{each.__doc__}" for name, each in BENCHMARKS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="benchmarks from the list below; default: all")
    add("--tiny", action="store_true", help="only show that they work")
    add("--no-peers", action="store_true", help="run only us and the bare floors")
    add("--without", action="append", default=[], choices=peers.NAMES, help="leave a peer out")
    add("--repeat", type=int, metavar="N", help="default: 1 to 5, by benchmark")
    place = parser.add_mutually_exclusive_group().add_argument
    place("--out", type=Path, metavar="FILE", help="default: build/benchmarks.json")
    place("--publish", action="store_true", help="write the results into docs/performance.md")
    add(
        "--release-python",
        default=os.environ.get("RELEASE_PYTHON"),
        metavar="PATH",
        help="for overhead, an interpreter that has the release; default: $RELEASE_PYTHON",
    )
    add(
        "--ray-python",
        default=os.environ.get("RAY_PYTHON", sys.executable),
        metavar="PATH",
        help="an interpreter that has ray[serve]; default: $RAY_PYTHON, or this one",
    )
    options = parser.parse_args(words)
    if unknown := [name for name in options.names if name not in BENCHMARKS]:
        parser.error(f"no benchmark is named {unknown[0]!r}; there are {', '.join(BENCHMARKS)}")
    if options.repeat is not None and options.repeat < 1:
        parser.error("--repeat must be at least 1")
    if options.publish:
        options.out = page.PATH.with_suffix(".json")
    options.out = options.out or ROOT / "build" / f"benchmarks{'-tiny' * options.tiny}.json"
    if options.tiny and options.out.resolve().is_relative_to(ROOT / "docs"):
        parser.error("figures from --tiny mean nothing, so they do not go into the docs")
    return options


def find_peers(options):
    found = {}
    for name in peers.NAMES:
        if options.no_peers or name in options.without:
            continue
        if program := peers.find(name, options.ray_python, options.release_python):
            found[name] = program
        else:
            print(f"{name} is not installed, and is left out", file=sys.stderr)
    return found


def main(words=None):
    """Return 1 if a benchmark failed to run. A missed target is a result, not a failure."""
    options = parse(words)
    found = find_peers(options)
    results, failed, began = {}, [], time.monotonic()
    for name in options.names or BENCHMARKS:
        benchmark, start = BENCHMARKS[name], time.monotonic()
        print(f"\n## {name}: {benchmark.__doc__}\n", flush=True)
        run = Run(options.tiny, options.repeat, found)
        try:
            benchmark(run)
        except Exception:
            traceback.print_exc()
            failed.append(name)
            continue
        results[name] = report.describe(benchmark, run)
        kept = report.save(options.out, name, results[name])
        if options.publish:
            page.write(page.PATH, kept)
        print(f"{tables.of_benchmark(results[name])}\n({time.monotonic() - start:.0f} s)")

    verdicts = [(name, each["met"]) for name in results for each in results[name]["targets"]]
    missed = dict.fromkeys(name for name, met in verdicts if met is False)
    print(f"\n{tables.summary(results)}")
    for label, names in (("MISSED in", missed), ("FAILED to run", failed)):
        if names:
            print(f"{label}: {', '.join(names)}")
    print(f"Results are in {options.out} ({time.monotonic() - began:.0f} s)")
    return 1 if failed else 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that children are ended.
    sys.exit(main())
