from pytest_sema.reference.abort import AbortController
from tests.reference.runtime.doubles import async_test, raise_observer_error


@async_test
async def test_each_listener_is_called_once_on_the_first_abort():
    controller, calls = AbortController(), []
    signal = controller.signal
    signal.add_listener(raise_observer_error)
    signal.add_listener(lambda: calls.append("early"))
    signal.add_listener(lambda: calls.append("unsubscribed"))()
    assert not signal.aborted
    controller.abort("first")
    controller.abort("second")
    signal.add_listener(lambda: calls.append("late"))
    await signal.wait()
    assert (signal.aborted, signal.reason, calls) == (True, "first", ["early", "late"])
