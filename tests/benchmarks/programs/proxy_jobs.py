"""One workload through one proxy, with all its servers. It writes its result to a file."""

import asyncio
import gc
import json
import random
import string
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import trustme

from ...support.programs import free_port
from ..isolation import require_isolation
from ..lean import Caller, connect, http_request
from ..peers import start_haproxy, wait_until_up
from ..processes import (
    allow_open_files,
    cpu_seconds,
    open_process,
    open_scratch,
    open_worker,
    resident_bytes,
)
from ..timing import percentile
from ..wrk import SMALL, chat, post, small_posts
from .engines import complete

NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{ worker_connections 4096; }}
http {{
    access_log off; keepalive_requests 1000000000; default_type application/json;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .;
    scgi_temp_path .; client_body_buffer_size 1m;
    server {{ listen 127.0.0.1:{}; listen 127.0.0.1:{}; return 200 '{{"text": "hello"}}'; }}
}}
"""
CAPACITY = 1000


@contextmanager
def open_proxy(kind, program, ports, flags=(), certificate=None):
    """Yield the process id, if it is known, and the port."""
    urls, port = [f"http://127.0.0.1:{each}" for each in ports], free_port()
    if kind == "none":
        yield None, ports[0]
        return
    if kind == "haproxy":
        records = [{"address": url, "max_ongoing_requests": CAPACITY} for url in urls]
        with start_haproxy(program, records, certificate=certificate) as started:
            yield started
        return
    if kind == "vllm":
        require_isolation()
        command = [program, "--worker-urls", *urls, "--log-level=error"]
        command += ["--worker-startup-check-interval=1", f"--prometheus-port={free_port()}"]
        ready = "/health"
    else:
        command = [sys.executable, "-m", "trio_longpoll", "gateway", "--log-level=error"]
        command += [f"--max-ongoing-requests={CAPACITY}", *(f"--replica={url}" for url in urls)]
        command += [f"--tls-cert={certificate}"] * bool(certificate)
        ready = "/_gateway/ready"

    def check():
        if certificate:
            return connect(port).close()
        with Caller(port) as caller:
            return caller.call(http_request("GET", ready))

    with open_process(*command, f"--port={port}", *flags) as process:
        wait_until_up(process, check)
        yield process.pid, port


def to_nginx(proxy, nginx, wrk, seconds, chat_size=None, tls=False, reconnects=False):
    """Requests for a second of the proxy's CPU, after a second's warm-up."""
    ports, request = [free_port(), free_port()], SMALL if chat_size is None else chat(chat_size)
    with open_scratch() as folder:
        (folder / "nginx.conf").write_text(NGINX.format(*ports))
        if certificate := tls and folder / "both.pem":
            trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
                certificate
            )
        with open_process(nginx, "-p", folder, "-c", "nginx.conf", "-e", "stderr") as process:
            wait_until_up(process, lambda: connect(ports[1]).close())
            with open_proxy(ports=ports, certificate=certificate, **proxy) as (pid, port):
                for span in filter(None, (1, seconds)):
                    before = cpu_seconds(pid)
                    count = post(
                        f"http{'s' * tls}://127.0.0.1:{port}", wrk, span, request, reconnects
                    )
                return count / (cpu_seconds(pid) - before)


def to_python(proxy, **load):
    with ExitStack() as stack:
        replicas = [stack.enter_context(open_worker("replica", capacity=CAPACITY)) for _ in "ab"]
        ports = [int(each.ready["address"].rpartition(":")[2]) for each in replicas]
        with open_proxy(ports=ports, **proxy) as (_, port):
            return small_posts(port, **load)


def tokens(proxy, streams, rate, seconds):
    """Once all streams are open: a token's delay, and the proxy's memory and tokens for its CPU."""

    async def read(number):
        await asyncio.sleep(ramp * number / streams)
        return await complete(port, f"stream {number}", round((ramp + seconds + 0.5) * rate))

    async def sample(at):
        await asyncio.sleep(at)
        return time.monotonic(), pid and cpu_seconds(pid), pid and resident_bytes(pid)

    async def main():
        samples = sample(ramp + 0.25), sample(ramp + 0.25 + seconds)
        return await asyncio.gather(*samples, *map(read, range(streams)))

    allow_open_files(2 * streams)
    model, ramp = {"cache_chars": 0, "seconds_a_char": 0, "token_seconds": 1 / rate}, seconds / 2
    with (
        open_worker("engines", count=2, **model) as engines,
        open_proxy(ports=engines.ready["ports"], **proxy) as (pid, port),
    ):
        gc.disable()  # The reader's pauses would count as the proxy's delay.
        (start, before, _), (end, after, memory), *results = asyncio.run(main())
    delays = [at - t["sent"] for each in results for at, t in each if start < at < end]
    cost = {"memory": memory, "rate": len(delays) / (after - before)} if pid else {}
    return {"p50": percentile(delays, 50), "p99": percentile(delays, 99), **cost}


def conversations(proxy, seconds, seed):
    """The share of the prompts' text that was cached, and the time to the first token."""
    draw, turns = random.Random(seed), []

    def text(length):
        return "".join(draw.choices(string.ascii_lowercase + " " * 5, k=length))

    async def converse(start, prompt, questions):
        await asyncio.sleep(start)
        for question in questions:
            prompt, asked_at = prompt + question, time.monotonic()
            (at, token), *_ = await complete(port, prompt, 4)
            if start > seconds / 4:
                turns.append((at - asked_at, token["cached"], len(prompt)))
            await asyncio.sleep(0.5)

    async def main():
        await asyncio.gather(*(converse(*each) for each in plans))

    systems, plans, now = [text(3000) for _ in range(24)], [], 0.0
    while (now := now + draw.expovariate(20)) < seconds:
        system = systems[0] if draw.random() < 0.5 else draw.choice(systems)
        plans.append((now, system, [text(600) for _ in range(4)]))
    model = {"cache_chars": 80_000, "seconds_a_char": 20e-6, "token_seconds": 0.1}
    with (
        open_worker("engines", count=4, **model) as engines,
        open_proxy(ports=engines.ready["ports"], **proxy) as (_, port),
    ):
        asyncio.run(main())
    waits, cached, lengths = zip(*turns, strict=True)
    hits = sum(cached) / sum(lengths)
    return {"hits": hits, "p50": percentile(waits, 50), "p99": percentile(waits, 99)}


if __name__ == "__main__":
    job, arguments, answer = sys.argv[1:]
    result = globals()[job](**json.loads(arguments))
    Path(answer).write_text(json.dumps({"result": result}))
