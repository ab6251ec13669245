from collections import Counter

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.routing.fleet import at_once, open_fleet, spread
from trio_longpoll import PrefixAffinity, RoundRobin
from trio_longpoll._gateway.models.service import policy_for_models
from trio_longpoll._routing.policies import prefix

SYSTEM = "You answer questions about trains, briefly and politely. " * 20


def turn(user, number):
    return f"\n{user} asks question {number}, which takes a while to put into words. " * 5


async def test_a_conversation_stays_where_most_of_it_has_been_read(autojump_clock):
    async with open_fleet("abcd") as (router, _):
        texts = {user: SYSTEM + turn(user, 0) for user in range(24)}
        calls = {user: router.submit(None, prefix=text) for user, text in texts.items()}
        homes = {user: await call.result() for user, call in calls.items()}
        assert len(set(homes.values())) > 2
        for number in range(1, 5):
            for user in texts:
                texts[user] += turn(user, number)
                assert await router.call(None, prefix=texts[user]) == homes[user]


async def test_only_a_long_new_conversation_leaves_a_busy_engine(autojump_clock):
    async with open_fleet("abcd", policy=policy_for_models()) as (router, _):
        home = await router.call(None, key="k", prefix=turn("a", 0))
        assert await router.call(None, key="k", prefix=turn("b", 0)) == home
        router.submit(trio.Event(), key="k")
        assert await router.call(None, key="k") == home
        assert await router.call(None, key="k", prefix=turn("c", 0)) != home


async def test_a_short_prefix_counts_too(autojump_clock):
    async with open_fleet("abcd") as (router, _):
        assert len(await spread(router, 20, prefix="hi")) == 1


async def test_a_common_greeting_does_not_draw_all_texts_to_one_replica(autojump_clock):
    async with open_fleet("abcd") as (router, _):
        texts = [SYSTEM[:70] + turn(user, 0) * 4 for user in range(40)]
        assert len({await router.call(None, prefix=text) for text in texts}) == 4


async def test_a_hot_prefix_spreads_and_makes_no_call_wait(autojump_clock):
    async with open_fleet("abcd", capacity=30) as (router, _):
        assert max((await at_once(router, 80, prefix=SYSTEM)).values()) <= 29
        for _ in range(120):
            router.submit(trio.Event(), prefix=SYSTEM)
        assert router.statistics().in_flight == 120


async def test_a_text_moves_when_its_replica_goes_and_then_stays(autojump_clock):
    async with open_fleet("abcd") as (router, fleet):
        fleet.remove(await router.call(None, prefix=SYSTEM))
        await wait_all_tasks_blocked()
        assert len(await spread(router, 20, prefix=SYSTEM)) == 1


async def test_the_memory_is_bounded_and_keeps_what_is_in_use(autojump_clock, monkeypatch):
    monkeypatch.setattr(prefix, "KEPT_BLOCKS", 100)
    policy = PrefixAffinity(then=RoundRobin())
    async with open_fleet("abcde", policy=policy) as (router, _):
        hot = Counter()
        for user in range(100):
            await router.call(None, prefix=f"{user}" * 40)
            hot[await router.call(None, prefix=SYSTEM)] += 1
        assert len(hot) == 1
        assert len(policy._holders) == 100


@pytest.mark.parametrize("opening", ["hi", "a question that takes a while to put into words. " * 9])
async def test_conversations_with_one_system_prompt_use_every_replica_and_each_stays(
    autojump_clock, opening
):
    async with open_fleet("abcd") as (router, _):
        texts = {user: f"{SYSTEM * 8}{user} {opening}" for user in range(60)}
        homes = {user: await router.call(None, prefix=text) for user, text in texts.items()}
        assert min(Counter(homes.values())[id] for id in "abcd") >= 5
        for _ in range(3):
            for user in texts:
                texts[user] += "and then?"
                assert await router.call(None, prefix=texts[user]) == homes[user]
