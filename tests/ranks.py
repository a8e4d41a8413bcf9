"""A group of gloo ranks on loopback, started once, that run the functions that tests send them."""

import contextlib
import datetime
import multiprocessing.connection
import os
import sys
import traceback

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

TIMEOUT = 600  # seconds: only to end a hang


def _serve(rank, count, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(store, count),
        rank=rank,
        world_size=count,
        timeout=datetime.timedelta(seconds=TIMEOUT),
    )
    while True:
        function, args = pipe.recv()
        torch.manual_seed(0)
        try:
            pipe.send((None, function(*args)))
        except BaseException:
            pipe.send((f"on rank {rank}: {traceback.format_exc()}", None))


class Ranks:
    def __init__(self, count, directories):
        self.count, self._directories, self._processes = count, directories, {}

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["primrefs.refs", "torch.distributed.tensor"])
        store = str(self._directories.mktemp("ranks") / "store")
        for rank in range(self.count):
            ours, theirs = context.Pipe()
            self._processes[ours] = context.Process(
                target=_serve, args=(rank, self.count, store, theirs)
            )
            self._processes[ours].start()
            theirs.close()

    def run(self, function, *args):
        """Each rank's result. After a failure the others may be waiting, so all start afresh."""
        if not self._processes:
            self._start()
        for pipe in self._processes:
            pipe.send((function, args))
        results = {}
        try:
            while waiting := [pipe for pipe in self._processes if pipe not in results]:
                if not (ready := multiprocessing.connection.wait(waiting, TIMEOUT)):
                    pytest.fail(f"{len(waiting)} rank(s) gave no answer in {TIMEOUT} seconds")
                failure, results[ready[0]] = ready[0].recv()
                if failure:
                    pytest.fail(failure, pytrace=False)
        except BaseException:
            self.stop()
            raise
        return [results[pipe] for pipe in self._processes]

    def stop(self):
        while self._processes:
            _, process = self._processes.popitem()
            process.kill()
            process.join()


@contextlib.contextmanager
def started(count, directories):
    ranks = Ranks(count, directories)
    try:
        yield ranks
    finally:
        ranks.stop()


class Traffic(TorchDispatchMode):
    """Counts this rank's collectives, and the bytes that it gets from other ranks in them.

    An all-reduce counts as if every other rank sent its whole operand.
    """

    rounds = received = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # so as to see the collectives that it makes
        result, name = op(*args, **(kwargs or {})), op.name()
        if "c10d" in name and "wait" not in name and "wrap" not in name:
            self.rounds += 1
            if "all_to_all" in name:
                self.received += (sum(args[1]) - args[1][dist.get_rank()]) * result.itemsize
            else:
                self.received += args[0].nbytes * (dist.get_world_size() - 1)
        return result
