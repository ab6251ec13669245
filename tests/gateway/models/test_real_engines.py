"""The real clients, through the command, to real llama.cpp servers."""

import json
import os
import signal
import subprocess
import sys
import threading
from collections import Counter
from contextlib import AsyncExitStack
from itertools import count

import anthropic
import httpx
import openai
import pytest
import trio
from prometheus_client.parser import text_string_to_metric_families

from tests.cli.running import open_serve
from tests.support.llama import engine_command, write_model
from tests.support.programs import ROOT, free_port, open_child, require
from trio_longpoll import open_client

KEYS = """
[shop]
key = "sk-shop"
models = ["small", "chat"]
[lab]
key = "sk-lab"
paths = ["/_gateway"]
"""
COMMAND = sys.executable, "-W", "error", "-m", "trio_longpoll"
MODELS = {"a": "small", "b": "small", "c": "large"}


class Callers:
    """Each client's own retries are off, so any error shows. A call gives its model's name."""

    def __init__(self, url):
        common = {"max_retries": 0, "timeout": 60}
        self.shop = openai.OpenAI(base_url=f"{url}/v1", api_key="sk-shop", **common)
        self.lab = anthropic.Anthropic(base_url=url, api_key="sk-lab", **common)
        self.tokens, self._numbers, self._lock = Counter(), count(), threading.Lock()

    def _asking(self, model):
        return {"model": model, "messages": [{"role": "user", "content": f"{next(self._numbers)}"}]}

    def _count(self, tenant, taken, given):
        assert given == 4
        with self._lock:
            self.tokens.update({(tenant, "input"): taken, (tenant, "output"): given})

    def chat(self, model):
        answer = self.shop.chat.completions.create(**self._asking(model), max_tokens=4)
        self._count("shop", answer.usage.prompt_tokens, answer.usage.completion_tokens)
        return answer.model

    def stream_chat(self, model):
        options = {"max_tokens": 4, "stream": True, "stream_options": {"include_usage": True}}
        *parts, last = self.shop.chat.completions.create(**self._asking(model), **options)
        assert len("".join(each.choices[0].delta.content or "" for each in parts)) == 4
        self._count("shop", last.usage.prompt_tokens, last.usage.completion_tokens)
        return last.model

    def respond(self, model):
        answer = self.shop.responses.create(model=model, input="hi", max_output_tokens=4)
        self._count("shop", answer.usage.input_tokens, answer.usage.output_tokens)
        return answer.model

    def stream_message(self, model):
        with self.lab.messages.stream(**self._asking(model), max_tokens=4, system="shared") as each:
            answer = each.get_final_message()
        taken = answer.usage.input_tokens + (answer.usage.cache_read_input_tokens or 0)
        self._count("lab", taken, answer.usage.output_tokens)
        return answer.model

    def look_around(self):
        assert [each.id for each in self.shop.models.list()] == ["chat", "small"]
        assert [each.id for each in self.lab.models.list()] == ["chat", "large", "small"]
        assert self.shop.models.retrieve("small").meta["n_vocab"] == 286
        assert self.lab.messages.count_tokens(**self._asking("large")).input_tokens > 9
        with pytest.raises(openai.PermissionDeniedError) as caught:
            self.chat("large")
        assert caught.value.code == "model_not_allowed" and caught.value.request_id
        with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
            self.stream_message("huge")


async def test_two_tenants_get_the_right_model_through_a_kill_and_a_rolling_restart(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    program, model, log = require("llama-server"), tmp_path / "model.gguf", tmp_path / "log"
    write_model(model)
    (tmp_path / "keys.toml").write_text(KEYS)
    ports, registers, answered = {id: free_port() for id in MODELS}, {}, Counter()

    async def start(id):
        """No record names a model: the gateway has to ask."""
        engine = engine_command(program, model, MODELS[id], ports[id])
        with_pid = ["sh", "-c", f'echo $$ > {tmp_path / id}; exec "$@"', "sh", *engine]
        flags = [f"--url={state}", f"--id={id}", "--check=/health", "--log-level=error"]
        command = [*COMMAND, "register", "llm", f"http://127.0.0.1:{ports[id]}", *flags]
        opening = open_child(*command, "--", *with_pid, cwd=ROOT, stderr=subprocess.DEVNULL)
        registers[id] = (await stack.enter_async_context(opening)).process

    async def until(is_true):
        with trio.fail_after(60):
            while not is_true():  # noqa: ASYNC110  (what it waits for is in other processes)
                await trio.sleep(0.05)

    def lines():
        return [json.loads(each) for each in log.read_text().split("\n")[:-1] if each[0] == "{"]

    async def wait_used(*ids):
        seen = len(lines())
        await until(lambda: {*ids} <= {e["replica"] for e in lines()[seen:] if e["status"] == 200})

    async def keep_calling(call, asked):
        while not enough.is_set():
            answered[asked, await trio.to_thread.run_sync(call, asked)] += 1
            await trio.sleep(0.05)

    async with open_serve() as state, open_client(state) as client, AsyncExitStack() as stack:
        await client.publish({"_services/llm": {"models": {"chat": ["large", "small"]}}})
        for id in MODELS:
            await start(id)
        flags = f"--url={state} --port=0 --idempotent=POST --access-log-format=json --drain-delay=0"
        command = [*COMMAND, "gateway", "llm", "--openai", "--keys", tmp_path / "keys.toml"]
        errors = stack.enter_context(log.open("w"))
        gateway = open_child(*command, *flags.split(), cwd=ROOT, stderr=errors)
        url = await (await stack.enter_async_context(gateway)).read_line()
        http = stack.enter_context(httpx.Client(base_url=url, headers={"x-api-key": "sk-lab"}))
        for name in "small", "large":
            await until(lambda name=name: http.get(f"/_gateway/ready?model={name}").is_success)
        callers, enough = Callers(url), trio.Event()
        stack.callback(callers.shop.close), stack.callback(callers.lab.close)
        await trio.to_thread.run_sync(callers.look_around)
        assert http.get("/slots").status_code == http.post("/lora-adapters").status_code == 403
        assert await trio.to_thread.run_sync(callers.stream_message, "large") == "large"

        async with trio.open_nursery() as nursery:
            nursery.start_soon(keep_calling, callers.chat, "chat")
            nursery.start_soon(keep_calling, callers.stream_chat, "small")
            nursery.start_soon(keep_calling, callers.respond, "small")
            nursery.start_soon(keep_calling, callers.stream_message, "small")
            await wait_used(*MODELS)
            # Only whole answers are asked of this one: a stream that has begun cannot be moved.
            os.kill(int((tmp_path / "c").read_text()), signal.SIGKILL)
            await until(lambda: answered["chat", "small"])
            await registers["c"].wait()
            await start("c")
            await wait_used("c")
            for id in "ab":
                registers[id].terminate()
                await registers[id].wait()
                await start(id)
                await wait_used(id)
            enough.set()
        families = text_string_to_metric_families(http.get("/_gateway/metrics").text)
        [tokens] = (each for each in families if each.name == "trio_longpoll_gateway_tokens")
        counted = Counter()
        for each in tokens.samples:
            counted[each.labels["tenant"], each.labels["gen_ai_token_type"]] += each.value
        for each in registers.values():
            each.terminate()
        for each in registers.values():
            await each.wait()
    assert set(answered) == {("small", "small"), ("chat", "large"), ("chat", "small")}
    assert counted == callers.tokens
    assert "sk-" not in log.read_text()
