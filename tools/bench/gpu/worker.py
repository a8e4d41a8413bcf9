"""A process that runs functions on request, and keeps its state between them."""

import contextlib
import multiprocessing
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection


class WorkerLostError(Exception):
    """The process raised, crashed or timed out, and has been terminated."""


def _serve_requests(connection: Connection) -> None:
    with contextlib.suppress(EOFError):
        while True:
            function, arguments = connection.recv()
            try:
                connection.send(function(*arguments))
            except (Exception, SystemExit):
                connection.send(WorkerLostError(traceback.format_exc()))


class Worker:
    """Unlike a ProcessPoolExecutor on Python 3.12, it can be terminated during a call."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, child_connection = context.Pipe()
        self._process = context.Process(
            target=_serve_requests, args=(child_connection,), daemon=True
        )
        self._process.start()
        child_connection.close()

    def call[*Arguments, Result](
        self, timeout: float, function: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result:
        """Return `function(*arguments)` from the process, or raise WorkerLostError."""
        try:
            self._connection.send((function, arguments))
            if self._connection.poll(max(timeout, 0)):
                reply = self._connection.recv()
            else:
                reply = WorkerLostError(f"{function.__name__} timed out after {timeout:.0f} s")
        except (EOFError, OSError):
            self._process.join(timeout=5)
            reply = WorkerLostError(f"the worker exited with code {self._process.exitcode}")
        if isinstance(reply, WorkerLostError):
            self.terminate()
            raise reply
        return reply

    def terminate(self) -> None:
        """Kill the process, and wait until it has released the device."""
        self._process.kill()
        self._process.join(timeout=10)
