"""One workload through one proxy, with all its servers. It writes its result to a file."""

import asyncio
import gc
import json
import random
import string
import sys
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import trustme

from ...support.llama import engine_command, write_model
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
from ..wrk import KEY, SMALL, chat, post, small_posts
from .engines import chat_with, complete

NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{ worker_connections 4096; }}
http {{
    access_log off; keepalive_requests 1000000000; default_type application/json;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .;
    scgi_temp_path .; client_body_buffer_size 1m;
    server {{
        listen 127.0.0.1:{}; listen 127.0.0.1:{};
        location = /v1/models {{ return 200 '{{"data": [{{"id": "m"}}]}}'; }}
        location / {{
            return 200 '{{"text": "hi", "usage": {{"prompt_tokens": 9, "completion_tokens": 1}}}}';
        }}
    }}
}}
"""
CAPACITY = 1000
KEYS = f"""
[benchmark]
key = "{KEY}"
models = ["m"]
requests_per_minute = 100_000_000
max_ongoing_requests = 10_000
"""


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
        command += ["--drain-delay=0"]
        command += [f"--max-ongoing-requests={CAPACITY}", *(f"--replica={url}" for url in urls)]
        command += [f"--tls-cert={certificate}"] * bool(certificate)
        ready = "/_gateway/ready"

    def check():
        if certificate:
            return connect(port).close()
        with Caller(port) as caller:
            return caller.call(http_request("GET", ready))

    with open_scratch() as folder:
        if "--openai" in flags:
            (folder / "keys.toml").write_text(KEYS)
            command += [f"--keys={folder / 'keys.toml'}", "--memory"]
        with open_process(*command, f"--port={port}", *flags) as process:
            wait_until_up(process, check)
            yield process.pid, port


def to_nginx(proxy, nginx, wrk, seconds, chat_size=None, tls=False, **how):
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
                    count = post(f"http{'s' * tls}://127.0.0.1:{port}", wrk, span, request, **how)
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


def converse(proxy, ports, plans, ask, pause, gateways=1):
    """Hold conversations; give the share of prompts that was cached, and the first token's time.

    Each plan is a start, a system prompt and some questions. The first quarter are not counted.
    """
    turns, draw = [], random.Random(0)

    async def hold(start, system, questions):
        await asyncio.sleep(start)
        messages = [{"role": "system", "content": system}]
        for question in questions:
            messages.append({"role": "user", "content": question})
            asked_at = time.monotonic()
            at, cached, length, answer = await ask(draw.choice(fronts), messages)
            messages += [{"role": "assistant", "content": answer}] * bool(answer)
            if start > plans[-1][0] / 4:
                turns.append((at - asked_at, cached, length))
            await asyncio.sleep(pause)

    async def main():
        await asyncio.gather(*(hold(*each) for each in plans))

    with ExitStack() as stack:
        fronts = [stack.enter_context(open_proxy(ports=ports, **proxy))[1] for _ in range(gateways)]
        asyncio.run(main())
    waits, cached, lengths = zip(*turns, strict=True)
    shares = {f"p{each}": percentile(waits, each) for each in (50, 90, 99)}
    return {"hits": sum(cached) / sum(lengths), **shares}


def plan_conversations(seed, seconds, rate, systems, system_size, question_size):
    """Half of them share the first system prompt."""
    draw, plans, now = random.Random(seed), [], 0.0

    def text(length):
        return "".join(draw.choices(string.ascii_lowercase + " " * 5, k=length))

    prompts = [text(system_size) for _ in range(systems)]
    while (now := now + draw.expovariate(rate)) < seconds or len(plans) < 2:
        system = prompts[0] if draw.random() < 0.5 else draw.choice(prompts)
        plans.append((now, system, [text(question_size) for _ in range(4)]))
    return plans


def conversations(proxy, seconds, seed, as_chats=False, gateways=1):
    async def ask(port, messages):
        text = "".join(each["content"] for each in messages)
        (at, token), *_ = await complete(port, messages if as_chats else text, 4)
        return at, token["cached"], len(text), ""

    plans = plan_conversations(seed, seconds, 20, 24, 3000, 600)
    model = {"cache_chars": 80_000, "seconds_a_char": 20e-6, "token_seconds": 0.1}
    with open_worker("engines", count=4, **model) as engines:
        return converse(proxy, engines.ready["ports"], plans, ask, 0.5, gateways)


def real_conversations(proxy, program, seconds, seed, width):
    async def ask(port, messages):
        events = await chat_with(port, messages, 8)
        parts = [(at, each["choices"][0]["delta"].get("content")) for at, each in events]
        said = [(at, text) for at, text in parts if text]
        cached, read = (events[-1][1]["timings"][each] for each in ("cache_n", "prompt_n"))
        return said[0][0], cached, cached + read, "".join(text for _, text in said)

    def is_healthy(port):
        with Caller(port) as caller:
            return caller.call(http_request("GET", "/health"))

    ports = [free_port() for _ in range(3)]
    with open_scratch() as folder, ExitStack() as stack:
        write_model(folder / "model.gguf", width, layers=2)
        for port in ports:
            command = engine_command(program, folder / "model.gguf", "m", port, slots=4)
            wait_until_up(stack.enter_context(open_process(*command)), partial(is_healthy, port))
        return converse(proxy, ports, plan_conversations(seed, seconds, 2, 6, 800, 200), ask, 1)


if __name__ == "__main__":
    job, arguments, answer = sys.argv[1:]
    result = globals()[job](**json.loads(arguments))
    Path(answer).write_text(json.dumps({"result": result}))
