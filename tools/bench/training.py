"""A distilgpt2 training step beside stock Inductor: `python -m primrefs.tools.bench.training`.

Needs transformers. Compile time and memory are each taken in a fresh process, with empty caches
and then with full ones.
"""

import importlib
import multiprocessing
import os
import resource
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch

from . import timing

_BACKENDS = ("inductor", "primrefs")
_BATCH, _LENGTH = 4, 128


def _steps(*backends: str) -> dict[str, Callable[[], None]]:
    models = importlib.import_module("transformers").AutoModelForCausalLM
    model = models.from_pretrained("distilbert/distilgpt2").train()
    model.loss_type = "ForCausalLM"
    tokens = torch.randint(model.config.vocab_size, (_BATCH, _LENGTH))

    def step_of(backend: str) -> Callable[[], None]:
        forward = torch.compile(model, backend=backend, fullgraph=True)

        def step() -> None:
            model.zero_grad()
            forward(tokens, labels=tokens, use_cache=False).loss.backward()

        return step

    return {backend: step_of(backend) for backend in backends}


def _alone(backend: str) -> str:
    step = _steps(backend)[backend]
    first, second, _ = (timing.seconds(step, "cpu") for _ in range(3))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return f"compiles in {first - second:.1f} s, peak memory {peak:.0f} MiB"


def _together() -> str:
    steps = _steps(*_BACKENDS)
    for step in steps.values():
        step()
    seconds = timing.race(steps, "cpu", fewest_rounds=9)
    return ", ".join(f"{backend} {seconds[backend]:.3f} s" for backend in _BACKENDS)


def _in_fresh_process(function: Callable[..., str], *args: str) -> str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main() -> None:
    for backend in _BACKENDS:
        with tempfile.TemporaryDirectory() as cache:
            os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, PRIMREFS_CACHE_DIR=cache)
            for state in ("cold", "warm"):
                print(f"{backend}, {state}:", _in_fresh_process(_alone, backend), flush=True)
    del os.environ["TORCHINDUCTOR_CACHE_DIR"], os.environ["PRIMREFS_CACHE_DIR"]
    print("a step:", _in_fresh_process(_together))


if __name__ == "__main__":
    main()
