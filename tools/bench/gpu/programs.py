"""The programs of the GPU benchmark, as data.

>>> from primrefs.tools.bench.gpu.programs import get_programs
>>> program = get_programs()["backward/softmax_4096"]
>>> program.make_inputs("meta")[0].shape, program.is_training
(torch.Size([16384, 4096]), True)
"""

import functools
import importlib
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .... import refs
from .. import cells
from ..jobs import JOBS

type Inputs = tuple[Tensor | nn.Module, ...]
type Function = Callable[..., Any]  # of a program's inputs, to a tensor or a tuple of them

SUITES = ("models", "jobs", "backward", "matrix", "small")  # by descending compile time
_TINY_SIZE = 32


@dataclass(frozen=True)
class Program:
    function: Function
    make_inputs: Callable[[str], Inputs]  # on a device, which may be "meta"
    is_training: bool = False  # `function` returns one tensor, and the backward is timed too
    direct_function: Function | None = None  # the same computation as a call of `refs`


class Input(NamedTuple):
    """A normally distributed input."""

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16


# The matrix's ops by the family of kernels that they run, as TritonConfig names the families.
FAMILIES = {
    "select": ("median", "quantile", "topk"),
    "scan": ("logcumsumexp", "cummax", "cumsum"),
    "softmax": ("softmax",),
    "reduce": ("var", "logsumexp", "norm", "argmax", "nanmean", "mean", "amax", "sum"),
}
_OPS: dict[str, Callable[[ModuleType, Tensor, int], Tensor]] = cells.OPS | {
    "norm": cells.OPS["vector_norm"],
    "logcumsumexp": lambda m, x, dim: m.logcumsumexp(x, dim),
    "quantile": lambda m, x, dim: m.quantile(x.float(), 0.9, dim),
    "topk": lambda m, x, dim: m.topk(x, 8, dim)[0],
}
_FLOAT_MATRIX, _HALF_MATRIX = Input((16384, 4096), torch.float32), Input((16384, 4096))
LAYOUTS = {  # the input and the reduced dim
    "inner": (_FLOAT_MATRIX, 1),
    "inner_bf16": (Input((32768, 4096)), 1),
    "vocab": (Input((1333, 50257), torch.float32), 1),
    "short": (Input((1048576, 64), torch.float32), 1),
    "outer": (_FLOAT_MATRIX, 0),
    "middle": (Input((256, 1013, 251), torch.float32), 1),
    "narrow_outer": (Input((1000003, 16), torch.float32), 0),
    "full": (Input((16000000,), torch.float32), 0),
}
_SMALL_LAYOUT = Input((64, 4096), torch.float32), 1

# The CPU jobs by their names here. They run at 8 times the batch size.
_CPU_JOBS = {
    "token_logprobs_entropy": "token_entropy",
    "greedy_topk": "greedy_topk",
    "percentile_clip": "percentile_clip",
    "climate_nanstats": "missing_data_statistics",
    "masked_mean_pool": "masked_mean_pool",
    "image_stats_nchw": "channel_statistics",
    "grad_health": "gradient_health",
    "max_drawdown": "max_drawdown",
    "kmeans_assign": "kmeans_assignment",
    "layer_norm_residual": "residual_layer_norm",
}


def _sample_top_p(logits: Tensor, noise: Tensor) -> Tensor:
    probabilities, token_ids = torch.sort((logits.float() / 0.8).softmax(-1), descending=True)
    is_outside = probabilities.cumsum(-1) - probabilities > 0.9
    scores = probabilities.masked_fill(is_outside, 0) / noise
    return token_ids.gather(-1, scores.argmax(-1, keepdim=True))


def _sample_top_k(logits: Tensor, noise: Tensor) -> Tensor:
    is_outside = logits < logits.topk(min(50, logits.shape[-1]))[0][:, -1:]
    probabilities = logits.float().masked_fill(is_outside, -math.inf).softmax(-1)
    return (probabilities / noise).argmax(-1)


def _route_experts(logits: Tensor) -> Tensor:
    weights = logits.float().softmax(-1).topk(8)[0]
    return weights / weights.sum(-1, keepdim=True)


def _quantize_blocks(x: Tensor) -> tuple[Tensor, Tensor]:
    blocks = x.float().view(len(x), -1, min(128, x.shape[1]))
    scales = blocks.abs().amax(-1, keepdim=True).clamp_min(1e-12) / 127
    return torch.round(blocks / scales).to(torch.int8), scales


def _apply_llama_norm(x: Tensor, weight: Tensor) -> Tensor:
    upcast = x.float()
    rstd = torch.rsqrt(upcast.pow(2).mean(-1, keepdim=True) + 1e-6)
    return weight * (upcast * rstd).to(x.dtype)


def _compute_loss(model: nn.Module, token_ids: Tensor) -> Tensor:
    with torch.autocast("cpu" if token_ids.is_cpu else "cuda", torch.bfloat16):
        logits = model(input_ids=token_ids).logits
    targets = token_ids.roll(-1, 1).flatten()
    return functional.cross_entropy(logits.float().flatten(0, 1), targets)


def _add_parameters(x: Input, count: int) -> list[Input]:
    """Return `x`, followed by `count` vectors with the size of its dim 1."""
    return [x, *[Input(x.shape[1:2], x.dtype)] * count]


def _apply_layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(x, weight.shape, weight, bias)


_BACKWARD: dict[str, tuple[Function, list[Input]]] = {
    "layer_norm_768": (_apply_layer_norm, _add_parameters(Input((65536, 768)), 2)),
    "layer_norm_4096": (_apply_layer_norm, _add_parameters(_HALF_MATRIX, 2)),
    "rms_norm_4096": (
        lambda x, weight: functional.rms_norm(x, weight.shape, weight, 1e-6),
        _add_parameters(_HALF_MATRIX, 1),
    ),
    "llama_norm_4096": (_apply_llama_norm, _add_parameters(_HALF_MATRIX, 1)),
    "group_norm": (
        lambda x, weight, bias: functional.group_norm(x, 8, weight, bias),
        _add_parameters(Input((32, 320, 64, 64)), 2),
    ),
    "batch_norm": (
        lambda x, weight, bias: functional.batch_norm(x, None, None, weight, bias, training=True),
        _add_parameters(Input((128, 128, 56, 56), torch.float32), 2),
    ),
    "softmax_4096": (lambda x: x.softmax(-1), [_HALF_MATRIX]),
    "normalize_1024": (lambda x: functional.normalize(x, dim=-1), [Input((65536, 1024))]),
    "std_outer": (lambda x: x.std(0), [_FLOAT_MATRIX]),
    "cumsum_inner": (lambda x: x.cumsum(1), [_FLOAT_MATRIX]),
    "amax_inner": (lambda x: x.amax(1), [_FLOAT_MATRIX]),
}


@dataclass(frozen=True)
class _InputFactory:
    is_tiny: bool

    def make_random(
        self, inputs: Sequence[Input], device: str, requires_grad: bool = False
    ) -> tuple[Tensor, ...]:
        max_size = _TINY_SIZE if self.is_tiny else math.inf
        make = functools.partial(torch.randn, device=device, requires_grad=requires_grad)
        return tuple(make([int(min(n, max_size)) for n in x.shape], dtype=x.dtype) for x in inputs)

    def make_logits_and_noise(self, batch_size: int, device: str) -> Inputs:
        (logits,) = self.make_random([Input((batch_size, 128256))], device)
        return 3 * logits, torch.empty(logits.shape, device=device).exponential_()

    def make_logits_and_targets(self, shape: tuple[int, int], device: str) -> Inputs:
        (logits,) = self.make_random([Input(shape)], device, requires_grad=True)
        return logits, torch.randint(logits.shape[1], (len(logits),), device=device)

    def make_job_inputs(self, job_name: str, device: str) -> Inputs:
        with torch.device(device):
            _, inputs = JOBS[job_name](0 if self.is_tiny else 1)
        copy_count, batch_size = 1 if self.is_tiny else 8, len(inputs[0])
        return tuple(torch.cat([x] * copy_count) if len(x) == batch_size else x for x in inputs)

    def make_model_inputs(self, name: str, device: str) -> Inputs:
        shape = (1, 8) if self.is_tiny else (8, 1024)
        vocab_size = _TINY_SIZE if self.is_tiny else 30000
        model = _build_model(name, device, self.is_tiny)
        return model, torch.randint(vocab_size, shape, device=device)


@functools.cache  # a new instance could invalidate the guards of compiled code
def _build_model(name: str, device: str, is_tiny: bool) -> nn.Module:
    """Return a three-layer language model with random weights and no dropout."""
    transformers = importlib.import_module("transformers")
    options = {"num_hidden_layers": 3, "use_cache": False}
    if name == "llama":
        options |= {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8}
    if is_tiny:
        options |= {"num_hidden_layers": 1, "hidden_size": 48, "vocab_size": _TINY_SIZE}
        options |= {"bos_token_id": 0, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(name, **options)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config).eval()


def _draw_shape(shape: Sequence[int], rng: random.Random) -> tuple[int, ...]:
    """Return a shape with at most as many elements, and at least a quarter as many."""
    sizes = [int(size * 3 ** rng.uniform(-1, 1)) for size in shape]
    if rng.random() < 0.5:
        sizes = [math.ceil(size / 8) * 8 for size in sizes]
    largest_dim = shape.index(max(shape))
    sizes[largest_dim] = 1
    sizes[largest_dim] = int(math.prod(shape) * rng.uniform(0.6, 1) / math.prod(sizes))
    return tuple(sizes)


def _make_op_program(op: str, x: Input, dim: int, factory: _InputFactory) -> Program:
    function = _OPS[op]
    return Program(
        lambda x: function(torch, x, dim),
        functools.partial(factory.make_random, [x]),
        direct_function=lambda x: function(refs, x, dim),
    )


def _generate_programs(factory: _InputFactory, seed: int) -> Iterator[tuple[str, Program]]:
    partial, make_random = functools.partial, factory.make_random
    for name in ("gpt2", "llama"):
        make_inputs = partial(factory.make_model_inputs, name)
        yield f"models/{name}", Program(_compute_loss, make_inputs, is_training=True)

    for name, job_name in _CPU_JOBS.items():
        with torch.random.fork_rng(devices=[]):
            function, _ = JOBS[job_name](0)
        yield f"jobs/{name}", Program(function, partial(factory.make_job_inputs, job_name))
    for name, function, make_inputs in (
        ("sample_top_p_64", _sample_top_p, partial(factory.make_logits_and_noise, 64)),
        ("sample_top_k_64", _sample_top_k, partial(factory.make_logits_and_noise, 64)),
        ("sample_top_k_1", _sample_top_k, partial(factory.make_logits_and_noise, 1)),
        ("route_experts", _route_experts, partial(make_random, [Input((65536, 256))])),
        ("quantize_blocks", _quantize_blocks, partial(make_random, [Input((16384, 7168))])),
        (
            "retrieve_top_100",
            lambda scores: scores.topk(min(100, scores.shape[-1]))[0],
            partial(make_random, [Input((64, 1000000), torch.float32)]),
        ),
    ):
        yield f"jobs/{name}", Program(function, make_inputs)

    for name, (function, inputs) in _BACKWARD.items():
        make_inputs = partial(make_random, inputs, requires_grad=True)
        yield f"backward/{name}", Program(function, make_inputs, is_training=True)
    for shape, function in (
        ((4096, 50257), functional.cross_entropy),
        ((2048, 128256), lambda x, targets: functional.cross_entropy(x.float(), targets)),
    ):
        make_inputs = partial(factory.make_logits_and_targets, shape)
        yield f"backward/cross_entropy_{shape[1]}", Program(function, make_inputs, is_training=True)

    ops = [op for family in FAMILIES.values() for op in family]
    for op in ops:
        for layout, (x, dim) in LAYOUTS.items():
            name = f"matrix/{op}/{layout}"
            if seed:
                x = x._replace(shape=_draw_shape(x.shape, random.Random(f"{seed} {name}")))
            yield name, _make_op_program(op, x, dim, factory)
    for op in ops:
        yield f"small/{op}", _make_op_program(op, *_SMALL_LAYOUT, factory)


@functools.cache
def get_programs(seed: int = 0, is_tiny: bool = False) -> dict[str, Program]:
    """Return the programs by "suite/name", roughly in descending order of compile time.

    A nonzero `seed` draws other shapes for the matrix. `is_tiny` shrinks every input.
    """
    return dict(_generate_programs(_InputFactory(is_tiny), seed))
