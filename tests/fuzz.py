"""Random reduction programs through the backend, judged by the oracle.

    python tests/fuzz.py --seed 1000 --minutes 20

A seed is one program. `--seed N --minutes 0` runs that one alone, and so reproduces its finding.
If the process dies, the culprit is the seed after the last one printed. With TRITON_INTERPRET=1,
the backend fuses as it does for a GPU, and our kernels run in Triton's interpreter.
"""

import argparse
import collections
import contextlib
import dataclasses
import importlib
import itertools
import math
import os
import random
import sys
import time
import traceback
import warnings
from unittest import mock

import torch
import torch.nn.functional as F
from torch._dynamo.exc import TorchRuntimeError, Unsupported
from torch.utils.checkpoint import checkpoint
from triton_harness import InterpreterBackend, _emulate_gpu

from primrefs import compiler, oracle
from primrefs.compiler import gpu_config, lowering, profitability
from primrefs.compiler.backward import backward
from primrefs.oracle.bounded import Bounded, from_tensor, roundoff
from primrefs.oracle.comparison import compare
from primrefs.oracle.truth import model_of, truth_of
from primrefs.prims.kernels.cpp import memory, streaming

# In a template, a, b and c are earlier values, d and e are dims of a, r is the dims to reduce, k
# is keepdim, s is a number, n is an integer that may not fit a narrow dtype, and t is a dtype.
POINTWISE = """
    {a} + {b}; {a} - {b}; {a} * {b}; {a} / ({b}.abs() + 1); {a} * {a}; {a} + {b} + {c}
    {a} + {s}; {s} - {a}; {a} * {s}; {a} / 3; {a} ** 2; -{a}; {a}.abs(); {a}.relu(); {a}.clone()
    {a}.tanh(); {a}.sigmoid(); {a}.clamp(max=1.75).exp(); {a}.abs().log1p(); ({a}.abs() + 1).rsqrt()
    {a}.sin(); {a}.cos(); {a}.clamp(-1.25, 1.75); torch.maximum({a}, {b}); {a}.nan_to_num(0, 1, -1)
    {a} * ({b} > {s}); torch.where({c} > 0, {a}, {b}); torch.where({a} < {b}, {a}, {s})
    {a}.masked_fill({b} < -1, -math.inf); {a} >= {b}; {a}.isnan() | ({b} != {s}); {a}.to({t})
    {a} + torch.ones_like({b}); {a} * {a}.shape[{d}]; {a}.add({b}, alpha=2); {a}.erf()
    {a}.sub({b}, alpha=3); {a}.add({s}, alpha=-2); {a}.clamp(max={n}); {a}.clamp(min={n}); {a} < {n}
    {a} + {n}; {a} & {b}; {a} ^ {n}; ~{a}; {a} >> 2; torch.minimum({a}, {b}); {a}.clamp(max={b})
    {a}.sign(); {a}.round(); {a}.trunc(); {a}.copysign({b}); ({a}.abs() + 1).log2(); {a}.hypot({b})
"""
VIEWS = """
    {a}.transpose({d}, {e}); {a}.transpose({d}, {e}).contiguous(); {a}.mT + {a}; {a}.flip({d})
    {a}.unsqueeze({d}); {a}.squeeze({d}); {a}.flatten({d}); {a}[1:]; {a}[..., ::2]; {a}[..., :1]
    {a}.select({d}, 0); {a}.expand({b}.shape); {a}.expand(3, *{a}.shape); {a}.reshape({b}.shape)
    {a}.unflatten({d}, (2, -1)); torch.cat([{a}, {b}], {d}); {a}[..., None] * {b}[..., None, :]
"""
REDUCTIONS = """
    {a}.sum({r}, {k}); {a}.mean({r}, {k}); {a}.amax({r}, {k}); {a}.amin({r}, {k}); {a}.sum()
    {a}.nansum({r}, {k}); {a}.nanmean({r}, {k}); {a}.sum({r}, {k}, dtype={t}); {a}.max()
    {a}.var({r}, keepdim={k}); {a}.std({r}, correction=0, keepdim={k}); {a}.logsumexp({r}, {k})
    torch.var_mean({a}, {r}, keepdim={k})[1]; {a}.aminmax(dim={d}, keepdim={k})[0]
    {a}.norm(2, {r}, {k}); {a}.norm(1, {r}, {k}); {a}.norm(math.inf, {r}, {k})
    ({a} > {s}).any({r}, {k}); {a}.all({r}, {k}); {a}.count_nonzero({r}); {a}.max({d}, {k})[0]
    (1 + {a}.tanh() / 64).prod({d}, {k})
"""
NORMALISATIONS = """
    {a}.softmax({d}); {a}.log_softmax({d}); F.layer_norm({a}, {a}.shape[-1:])
    F.rms_norm({a}, {a}.shape[-1:], eps=1e-3); {a} - {a}.mean({r}, True); F.normalize({a}, dim={d})
    {a} - {b}.amax({r}, True); {a} * ({a} == {a}.amin({r}, True)); {a} + {a}.mean({r})
"""
SCANS_AND_ORDERS = """
    {a}.cumsum({d}); {a}.cummax({d})[0]; {a}.logcumsumexp({d}); (1 + {a}.tanh() / 64).cumprod({d})
    {a}.median({d}, {k})[0]; {a}.nanmedian({d}, {k})[0]; {a}.kthvalue(2, {d}, {k})[0]
    {a}.topk(2, {d})[0]; {a}.quantile(0.25, {d}, {k}); {a}.sort({d})[0]
"""
# A near tie may move an index far, which the oracle allows for in a result alone.
INDICES = """
    {a}.argmax({d}, {k}); {a}.argmin(); {a}.min({d}, {k})[1]; {a}.cummin({d})[1]
    {a}.median({d})[1]; {a}.topk(2, {d}, largest=False)[1]
"""
WEIGHTS = {
    POINTWISE: 8,
    VIEWS: 3,
    REDUCTIONS: 7,
    NORMALISATIONS: 3,
    SCANS_AND_ORDERS: 1,
    INDICES: 1,
}

FLOATS = [torch.float32] * 4 + [torch.float64, torch.bfloat16, torch.float16]
DTYPES = [*FLOATS, *FLOATS, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool]
SIZES = [1, 2, 3, 4, 7, 8, 9, 16, 17, 33, 64, 70]
LAYOUTS = ["contiguous"] * 3 + ["transposed", "strided", "padded"]
FINITE = ["normal"] * 4 + ["ties", "counts", "negative"]
NOT_FINITE = ["a nan", "nans", "an inf", "leading -inf", "not finite"]
MODES = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
    "gradients": torch.enable_grad,
}
# For each mode, the transforms that the compiled function may apply to the program.
TRANSFORMS = dict.fromkeys(MODES, (None, None, None, "vmap")) | {
    "no_grad": (None, None, None, "vmap", "jvp", "jvp"),
    "gradients": (None, None, None, "grad", "checkpoint", "vmap"),
}
BATCH_SIZE = 2  # of vmap
MOST_ELEMENTS = 2**18
USES_GPU_PASSES = os.environ.get("TRITON_INTERPRET") == "1"


@dataclasses.dataclass(frozen=True)
class Input:
    pattern: str
    shape: tuple
    dtype: torch.dtype
    layout: str
    seed: int

    def made(self, growth=0, batch_index=0):
        shape = [size + growth * (size > 1) for size in self.shape]
        data = oracle.sample(self.pattern, shape, self.dtype, seed=self.seed + batch_index)
        return oracle.laid_out(data, self.layout)


@dataclasses.dataclass(frozen=True)
class Program:
    source: str
    inputs: list
    mode: str
    dynamic: bool
    always_kernels: bool  # whether the thresholds on sizes are lowered to 1
    overwrites: bool  # whether the first input is zeroed at the end
    transform: str | None = None
    batch_dim: int = 0  # of the inputs under vmap

    def function(self):
        namespace = {"torch": torch, "F": F, "math": math}
        exec(self.source, namespace)
        return namespace["program"]

    def __str__(self):
        settings = {name: x for name, x in vars(self).items() if name not in ("source", "inputs")}
        return "\n".join([self.source, *map(str, self.inputs), str(settings)])


def _shape(rng, is_large):
    shape = rng.choices(SIZES, k=rng.choice([1, 2, 2, 2, 3, 3, 4]))
    if rng.random() < 0.3:  # equal sizes let a wrong axis pass for the right one
        shape = [shape[0]] * len(shape)
    while math.prod(shape) > 5000:
        shape[shape.index(max(shape))] //= 4
    if is_large:
        shape[rng.randrange(len(shape))] *= rng.randint(50_000, 120_000) // math.prod(shape)
    return shape


def _inputs(rng, shape, is_finite):
    dtype = rng.choice(FLOATS if is_finite else DTYPES)
    for number in range(rng.randint(1, 3)):
        own = shape
        if number and rng.random() < 0.5:
            own = [rng.choice([size, size, 1]) for size in shape[rng.randrange(len(shape)) :]]
        if number and rng.random() < 0.5:
            dtype = rng.choice(DTYPES)
        has_specials = dtype.is_floating_point and not is_finite and rng.random() < 0.25
        pattern = rng.choice(NOT_FINITE if has_specials else FINITE)
        yield Input(pattern, tuple(own), dtype, rng.choice(LAYOUTS), rng.randrange(1000))


def _expression(rng, family, values, dims):
    """Large and recent values, and the same `dims`, are favoured, since those fuse."""
    names = list(values)
    weights = [(place + 2) * x.numel() ** 0.5 for place, x in enumerate(values.values())]
    a, c = rng.choices(names, weights, k=2)
    b = rng.choice(names[-3:] if rng.random() < 0.5 else names)
    d, e = (rng.randrange(max(values[a].ndim, 1)) for _ in range(2))
    d, r = (dims[0], dims) if rng.random() < 0.75 else (d, (d,))
    k, s, t = rng.random() < 0.7, rng.choice([0, 1, 2, -1, 0.5, 0.1, -2.5]), rng.choice(DTYPES)
    n = rng.choice([3, 200, 256, -3, -129])
    template = rng.choice(family.strip().replace("\n", ";").split(";")).strip()
    return template.format(a=a, b=b, c=c, d=d, e=e, r=r, k=k, s=s, n=n, t=t)


def _evaluated(expression, values):
    """Its value, unless torch refuses it, or it may overflow, which the oracle does not follow."""
    names = {"torch": torch, "F": F, "math": math}
    used = {name: x for name, x in values.items() if name in expression}

    def function(*operands):
        return eval(expression, names, dict(zip(used, operands, strict=True)))

    try:
        (like,) = compiler.trace(function, *used.values()).outputs
        result = function(*used.values()) if 0 < like.numel() <= MOST_ELEMENTS else None
    except (RuntimeError, IndexError, TypeError, ValueError, AttributeError):
        return None
    if result is None or not result.is_floating_point():
        return result
    exact = function(*(x.float() if x.is_floating_point() else x for x in used.values()))
    largest = exact.nan_to_num(0, 0, 0).abs().max()
    return result if largest < 2e4 and result.isinf().equal(exact.isinf()) else None


def generate(seed, large_fraction=0.2):
    rng = random.Random(seed)
    mode = rng.choices(list(MODES), [4, 1, 1, 3])[0]
    transform = rng.choice(TRANSFORMS[mode])
    has_derivatives = mode == "gradients" or transform == "jvp"
    is_large = rng.random() < large_fraction
    shape = _shape(rng, is_large)
    inputs = list(_inputs(rng, shape, has_derivatives))
    dims = tuple(rng.sample(range(len(shape)), min(len(shape), rng.choice([1, 1, 1, 2, 3]))))
    values = {f"x{number}": x.made() for number, x in enumerate(inputs)}
    header, lines, results = f"def program({', '.join(values)}):", {}, []
    length = rng.randint(6, 12 if has_derivatives else 24)
    while len(lines) < length or not results:
        (family,) = rng.choices(list(WEIGHTS), list(WEIGHTS.values()))
        expression, name = _expression(rng, family, values, dims), f"v{len(lines):02}"
        if (value := _evaluated(expression, values)) is None:
            continue
        lines[name] = expression
        if family is not INDICES:
            values[name] = value
        if family is not VIEWS:
            results.append(name)
    read = " ".join(lines.values())
    results = [name for name in results if name not in read or rng.random() < 0.2] or results
    body = [f"{name} = {expression}" for name, expression in lines.items()]
    return Program(
        "\n    ".join([header, *body, f"return [{', '.join(results)}]"]),
        inputs,
        mode,
        dynamic=rng.random() < 0.25,
        always_kernels=not is_large and rng.random() < 0.85,
        overwrites=mode != "gradients" and rng.random() < 0.15,
        transform=transform,
        batch_dim=rng.choice([0, -1]),
    )


def _list_floats(tensors):
    return [x for x in tensors if x.is_floating_point()]


def _bind_nonfloats(function, inputs):
    """Return `function` of its floating inputs, as its floating results and all of its results."""

    def bound(*floats):
        pending = list(floats)
        results = function(*[pending.pop(0) if x.is_floating_point() else x for x in inputs])
        return _list_floats(results), results

    return bound


def _apply_transform(program, result_dtypes):
    """Return the function to compile. It takes the inputs, and the tangents or cotangents."""
    pure = program.function()
    has_floats = any(dtype.is_floating_point for dtype in result_dtypes)

    def transformed(inputs, directions):
        floats, bound = _list_floats(inputs), _bind_nonfloats(pure, inputs)
        if program.transform == "vmap":
            return torch.vmap(pure, in_dims=program.batch_dim)(*inputs)
        if program.transform == "checkpoint":
            return checkpoint(pure, *inputs, use_reentrant=False)
        if program.transform == "jvp" and has_floats:
            _, tangents, results = torch.func.jvp(bound, (*floats,), (*directions,), has_aux=True)
            return [*results, *tangents]
        if program.transform == "grad" and has_floats:
            _, pull_back, results = torch.func.vjp(bound, *floats, has_aux=True)
            return [*results, *pull_back(directions)]
        return pure(*inputs)

    def overwriting(inputs, directions):
        results = [y.clone() for y in transformed(inputs, directions)]
        inputs[0].zero_()
        return results

    return overwriting if program.overwrites else transformed


def _make_batches(program, growth):
    """Return the inputs of each call of the program: one call, unless vmap makes several."""
    count = BATCH_SIZE if program.transform == "vmap" else 1
    return [[x.made(growth, index) for x in program.inputs] for index in range(count)]


def _make_directions(program, graph):
    """Return the tangents of the inputs for jvp, and otherwise the cotangents of the results."""
    metas = [x.meta for x in graph.inputs] if program.transform == "jvp" else graph.outputs
    return [oracle.cotangent(x) for x in metas if x.dtype.is_floating_point]


def _run(program, function, graph, growth):
    """Return, for each call of the program, its results and then any tangents or gradients."""
    batches, directions = _make_batches(program, growth), _make_directions(program, graph)
    inputs, is_batched = batches[0], program.transform == "vmap"
    if is_batched:
        inputs = [torch.stack(xs, program.batch_dim) for xs in zip(*batches, strict=True)]
    needs_backward = program.mode == "gradients" and program.transform != "grad"
    leaves = [x.requires_grad_() for x in _list_floats(inputs) if needs_backward]
    with MODES[program.mode]():
        results = function(inputs, directions)
    gradients = [torch.zeros_like(x) for x in leaves if directions]
    floats = _list_floats(results) if gradients else []
    if pairs := [(y, g.expand_as(y)) for y, g in zip(floats, directions) if y.requires_grad]:  # noqa: B905
        outputs, cotangents = zip(*pairs, strict=True)
        gradients = torch.autograd.grad(outputs, leaves, cotangents, materialize_grads=True)
    if not is_batched:
        return [[*results, *gradients]]
    gradients = [x.movedim(program.batch_dim, 0) for x in gradients]
    return list(zip(*results, *gradients, strict=True))


def _truths(program, graph, inputs):
    """For each tensor that `_run` gives for one call, the truth and its arithmetic."""
    model, directions = model_of(graph), _make_directions(program, graph)
    truths = truth_of(graph, inputs, model)
    float_outputs = [y for y in graph.outputs if y.dtype.is_floating_point]
    if float_outputs and (program.mode == "gradients" or program.transform == "jvp"):
        made = [*graph.inputs, *(x for node in graph.nodes for x in node.results)]
        coarsest = max(roundoff(x.meta.dtype) for x in made if x.meta.dtype in FLOATS)
        model = dataclasses.replace(model, least_roundoff=coarsest)
        if program.transform == "jvp":  # the transpose of the linear map from the cotangents
            ones = [torch.ones(y.shape, dtype=y.dtype) for y in float_outputs]
            transposed = truth_of(backward(backward(graph)), inputs + ones + directions, model)
            truths += transposed[len(directions) :]
        else:
            truths += truth_of(backward(graph), inputs + directions, model)
    return truths, model.arithmetic


def _compare_tensor(actual, eager, truth, arithmetic, tally):
    """Return what is wrong with `actual`, or None."""
    tally["tensors"] += 1
    if (actual.shape, actual.dtype) != (eager.shape, eager.dtype):
        return f"{actual.dtype} {actual.shape}, not {eager.dtype} {eager.shape}"
    if not (miss := compare(truth, actual, arithmetic)):
        return None
    # The oracle bounds one kernel, and a whole program can take even eager out of bounds.
    like_eager = Bounded(from_tensor(eager, arithmetic).value, truth.error)
    if compare(truth, eager, arithmetic) and not compare(like_eager, actual, arithmetic):
        tally["tensors that miss just as eager's do"] += 1
        return None
    return f"{miss}; eager has {eager[miss.index].item()}"


def _faults(program, compiled, function, growth, tally):
    batches = _make_batches(program, growth)
    try:
        program.function()(*batches[0])
        graph = compiler.trace(program.function(), *batches[0])
        expected = _run(program, function, graph, growth)
    except (RuntimeError, IndexError):
        tally["runs that eager refused"] += 1
        return
    actual = _run(program, compiled, graph, growth)
    for inputs, *results in zip(batches, actual, expected, strict=True):
        truths, arithmetic = _truths(program, graph, inputs)
        for index, tensors in enumerate(zip(*results, truths, strict=True)):
            if problem := _compare_tensor(*tensors, arithmetic, tally):
                yield f"tensor {index}, with sizes grown by {growth}: {problem}"


@contextlib.contextmanager
def lower_size_thresholds():
    """Small inputs then take the kernels, the fusions and the memory paths of large ones."""
    config = dataclasses.replace(gpu_config.CONFIG, min_elements=1, launch_bytes=0)
    with (
        mock.patch.object(lowering, "SMALLEST_KERNEL", 1),
        mock.patch.object(profitability, "FRESH_MEMORY_BYTES", 2**12),
        mock.patch.object(memory, "_SMALLEST", 2**10),
        mock.patch.multiple(streaming, FEWEST_BYTES=1, _SHORTEST_RUN=64),
        mock.patch.object(gpu_config, "CONFIG", config),
    ):
        yield


def findings(program, tally):
    """What is wrong with the compiled program. `tally` counts what was judged."""
    graph = compiler.trace(program.function(), *_make_batches(program, 0)[0])
    function = _apply_transform(program, [y.dtype for y in graph.outputs])
    torch.compiler.reset()
    options = {"fullgraph": True, "dynamic": program.dynamic}
    compiled = torch.compile(function, backend="primrefs", **options)
    with lower_size_thresholds() if program.always_kernels else contextlib.nullcontext():
        try:
            growths = [0, 2] if program.dynamic else [0]
            return [x for n in growths for x in _faults(program, compiled, function, n, tally)]
        except Exception:
            failure = traceback.format_exc(limit=-6)
    try:
        _run(program, torch.compile(function, backend="eager", **options), graph, 0)
    except (TorchRuntimeError, Unsupported):  # Dynamo's run on fake tensors rejects `mask >> 2`
        tally["programs that reach no backend"] += 1
        return []
    return [failure]


def run_programs(options):
    """Return whether any program had a finding."""
    start, tally = time.monotonic(), collections.Counter()
    for seed in itertools.count(options.seed):
        # The interpreter would take minutes for one large program.
        program = generate(seed, large_fraction=0) if USES_GPU_PASSES else generate(seed)
        found = findings(program, tally)
        tally.update({"programs": 1, "programs with findings": bool(found)})
        if found:
            print(f"\npython {sys.argv[0]} --seed {seed} --minutes 0", program, *found, sep="\n")
        minutes = (time.monotonic() - start) / 60
        print(f"seed {seed}, {minutes:.1f} minutes: {dict(tally)}", flush=True)
        if minutes >= options.minutes:
            return tally["programs with findings"] > 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the first program")
    parser.add_argument("--minutes", type=float, default=1)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if not USES_GPU_PASSES:
        return run_programs(options)
    importlib.import_module("triton_interpreter").install()
    with _emulate_gpu(InterpreterBackend()):
        return run_programs(options)


if __name__ == "__main__":
    sys.exit(main())
