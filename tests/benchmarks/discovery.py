"""From a change of a Pod to a router's table."""

import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from tests.support.kubernetes import Namespace, run_kubernetes

from .processes import cpu_seconds, is_asleep, open_scratch, open_worker


def pods(run):
    """A Pod turns ready or unready, on a real API server"""
    counts, changes = run.size(((10, 1000), 400), ((1, 3), 2))
    with open_scratch() as folder, run_kubernetes(folder) as cluster:
        spaces = {f"{count:,} Pods": _fill(cluster, count) for count in counts}
        for subject in run.turns(spaces, 3):
            space = spaces[subject]
            kubeconfig = str(cluster.write_kubeconfig(space.name, token=cluster.admin_token))
            with open_worker("discovering", kubeconfig=kubeconfig) as router:
                while not is_asleep(router.pid):  # It is still setting its replicas up.
                    pass
                before, waits, wholes = cpu_seconds(router.pid), [], []
                for number in range(changes):
                    asked = time.monotonic()
                    space.set_status("pod-0", "127.0.0.1", ready=bool(number % 2))
                    answered = time.monotonic()
                    seen = router.ask()
                    if seen["replicas"] != router.ready["replicas"] - 1 + number % 2:
                        raise RuntimeError(f"the router has {seen['replicas']} replicas")
                    waits.append(max(0, seen["at"] - answered))
                    wholes.append(seen["at"] - asked)
                used = cpu_seconds(router.pid) - before
            run.record("from the request", "ms", subject, 1000 * median(wholes))
            run.record("from the answer, slowest", "ms", subject, 1000 * max(waits))
            run.record("CPU", "ms a change", subject, 1000 * used / changes)
    few, many = spaces
    run.target("from the answer, slowest", many, at_most=100, worst=True)
    run.target("CPU", many, few, at_most=1.2)


def _fill(cluster, count):
    space, spec = Namespace(cluster), {"selector": {"app": "llm"}, "ports": [{"port": 8000}]}
    space.call("POST", "services", {"metadata": {"name": "llm"}, "spec": spec})
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda number: space.add_pod(f"pod-{number}", "127.0.0.1"), range(count)))
    return space
