import pytest
import trio

from trio_longpoll._core.tasks.nursery import open_hidden_nursery


async def fail(error):
    raise error


@pytest.mark.parametrize(
    "error", [KeyError("k"), KeyboardInterrupt(), ExceptionGroup("the caller's", [KeyError("k")])]
)
async def test_the_bodys_error_comes_out_as_itself(error):
    error.__context__ = context = OSError()
    with pytest.raises(type(error)) as caught:  # noqa: PT012
        async with open_hidden_nursery() as nursery:
            nursery.start_soon(trio.sleep_forever)
            raise error
    assert caught.value is error
    assert error.__context__ is context


async def test_a_tasks_error_ends_the_block_as_itself():
    with pytest.raises(KeyError):  # noqa: PT012
        async with open_hidden_nursery() as nursery:
            nursery.start_soon(fail, KeyError())
            await trio.sleep_forever()


async def test_of_two_errors_the_bodys_is_raised_and_the_other_logged(caplog):
    with pytest.raises(IndexError):  # noqa: PT012
        async with open_hidden_nursery() as nursery:
            nursery.start_soon(fail, KeyError("from the task"))
            try:
                await trio.sleep_forever()
            finally:
                raise IndexError
    assert "from the task" in caplog.text


async def test_the_error_that_is_raised_carries_every_other_and_its_own_context():
    async def fail_at_the_end(error):
        try:
            await trio.sleep_forever()
        finally:
            raise error

    raised, others = IndexError(), {KeyError(), OSError()}
    raised.__context__ = context = ValueError()
    with pytest.raises(IndexError):  # noqa: PT012
        async with open_hidden_nursery(), open_hidden_nursery() as nursery:
            for error in others:
                nursery.start_soon(fail_at_the_end, error)
            raise raised
    assert set(raised.__context__.exceptions) == others
    assert raised.__context__.__context__ is context


@pytest.mark.parametrize("order", [KeyboardInterrupt, SystemExit])
async def test_a_tasks_order_to_exit_comes_before_the_bodys_error(order, caplog):
    with pytest.raises(order):  # noqa: PT012
        async with open_hidden_nursery() as nursery:
            nursery.start_soon(fail, order())
            try:
                await trio.sleep_forever()
            finally:
                raise IndexError("from the body")
    assert "from the body" in caplog.text


async def test_an_outer_cancellation_passes_through():
    with trio.CancelScope() as scope:
        async with open_hidden_nursery() as nursery:
            nursery.start_soon(trio.sleep_forever)
            scope.cancel()
            await trio.sleep_forever()
    assert scope.cancelled_caught
