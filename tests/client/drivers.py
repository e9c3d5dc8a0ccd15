"""Lets one test drive both clients."""

import asyncio
import inspect
import threading
from contextlib import contextmanager

import gradserve


class Blocking:
    """An `AsyncClient` with the face of a `Client`.

    Its loop keeps turning between calls, as a program's would.
    """

    def __init__(self, client, loop):
        self._client, self._loop = client, loop

    def __getattr__(self, name):
        return lambda *arguments, **keywords: self._run(
            getattr(self._client, name), *arguments, **keywords
        )

    def explain_stream(self, *arguments, **keywords):
        results = self._run(self._client.explain_stream, *arguments, **keywords)
        try:
            while (result := self._run(anext, results, None)) is not None:
                yield result
        finally:
            if self._loop.is_running():
                self._run(results.aclose)

    def _run(self, function, *arguments, **keywords):
        async def call():
            value = function(*arguments, **keywords)
            return await value if inspect.isawaitable(value) else value

        return asyncio.run_coroutine_threadsafe(call(), self._loop).result(150)


@contextmanager
def async_client(*arguments, **keywords):
    loop, over = asyncio.new_event_loop(), asyncio.Event()

    def turn():
        """Runs the loop, and ends as `asyncio.run` does.

        A loop that merely stopped would keep gRPC's last calls and their connections.
        """
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(over.wait())

    (thread := threading.Thread(target=turn, daemon=True)).start()
    client = Blocking(gradserve.AsyncClient(*arguments, **keywords), loop)
    try:
        yield client
    finally:
        client.close()
        loop.call_soon_threadsafe(over.set)
        thread.join()
