import trio
from trio.testing import wait_all_tasks_blocked

from trio_longpoll.transports._background import in_background


async def test_tasks_have_ended_when_the_block_has_even_if_it_is_cancelled():
    async def work():
        try:
            await trio.sleep_forever()
        finally:
            ended.append(True)

    ended = []
    with trio.CancelScope() as scope:
        async with in_background(work, "first"), in_background(work, "second"):
            scope.cancel()
    assert ended == [True, True]


async def test_a_task_that_fails_is_logged_and_the_program_goes_on(caplog):
    async def fail():
        raise ZeroDivisionError

    async with in_background(fail, "watch"):
        await wait_all_tasks_blocked()
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError]
