"""The cases of the sweep: for one matrix case and one TritonConfig field, each of its values."""

import dataclasses
import functools
import random
from collections.abc import Sequence

from torch import Tensor
from torch._functorch import config as functorch_config
from torch._inductor import config as inductor_config

from ....prims import prim
from ....prims.kernels import KernelSpec, backends
from ....prims.kernels.triton import TritonBackend, TritonConfig, runtime
from ....prims.kernels.triton.backend import KernelConfig
from ....prims.kernels.triton.program import KernelProgram
from ....prims.portable import Run
from .benchmarks import Benchmark, compile_function
from .programs import FAMILIES, LAYOUTS, Function, Program
from .results import SWEEP_BASELINE

_FIELDS = {field.name: field for field in dataclasses.fields(TritonConfig)}


@dataclasses.dataclass(frozen=True)
class _SweepBackend(TritonBackend):
    """Records the specs that it is asked for. In a dry run, every kernel returns zeros."""

    specs: list[KernelSpec] = dataclasses.field(default_factory=list, compare=False)
    launchers: dict[KernelSpec, Run | None] = dataclasses.field(default_factory=dict, compare=False)

    def compile_kernel(self, spec: KernelSpec) -> Run | None:
        if spec not in self.launchers:  # which survive `forget_plans`
            self.launchers[spec] = super().compile_kernel(spec)
        return self.launchers[spec]

    def generate(self, spec: KernelSpec, config: KernelConfig) -> KernelProgram:
        self.specs.append(spec)
        return super().generate(spec, config)

    def compile(self, program: KernelProgram) -> Run:
        device = program.operands[0].device
        if device.type != "cpu":
            return super().compile(program)
        result_count = len(program.results)
        return lambda _: [
            x.zero_() for x in runtime.allocate_buffers(program, device)[:result_count]
        ]


def list_case_names() -> list[str]:
    """Return each "matrix/op/layout/field", shuffled so that a timeout affects all fields alike."""
    names = [
        f"matrix/{op}/{layout}/{field.name}"
        for field in _FIELDS.values()
        if field.metadata.get("alternatives")
        for family in field.metadata["families"]
        for op in FAMILIES[family]
        for layout in LAYOUTS
    ]
    return random.Random(0).sample(names, len(names))


def get_family(case_name: str) -> str:
    return next(family for family, ops in FAMILIES.items() if case_name.split("/")[1] in ops)


def _bind_backend(function: Function, backend: TritonBackend) -> Function:
    def call(x: Tensor) -> Tensor:
        if backends.OVERRIDES.get(x.device.type) is not backend:
            backends.OVERRIDES[x.device.type] = backend
            prim.forget_plans()
        with backends.ignore_min_elements():
            return function(x)

    return call


def _make_implementation(program: Program, family: str, backend: TritonBackend) -> Function:
    if family != "softmax":
        assert program.direct_function
        return _bind_backend(program.direct_function, backend)
    # A direct softmax is a reduction and a map: only compiled code has the fused kernel.
    # The keys of the graph caches do not include the config.
    inductor_config.fx_graph_cache = functorch_config.enable_autograd_cache = False
    return _bind_backend(compile_function(program.function, "primrefs"), backend)


def changes_programs(config: TritonConfig, specs: Sequence[KernelSpec]) -> bool:
    """Return whether `config` and the default config differ in the program for any of `specs`."""
    default, alternative = TritonBackend(), TritonBackend(config)
    try:
        return any(default.generate_program(x) != alternative.generate_program(x) for x in specs)
    except Exception:
        return True  # the alternative's first call reports the exception


def make_sweep_benchmark(case_name: str, programs: dict[str, Program], device: str) -> Benchmark:
    """Return the default and the alternatives that change a kernel, or nothing if none does."""
    program_name, _, field_name = case_name.rpartition("/")
    program = programs[program_name]
    make_inputs = functools.partial(program.make_inputs, device)
    make_implementation = functools.partial(_make_implementation, program, get_family(case_name))
    default_backend = _SweepBackend()
    default = make_implementation(default_backend)
    default(*make_inputs())
    alternatives = {}
    for value in _FIELDS[field_name].metadata["alternatives"]:
        config = TritonConfig(**{field_name: value})
        if changes_programs(config, default_backend.specs):
            alternatives[f"{field_name}={value}"] = make_implementation(_SweepBackend(config))
    implementations = {SWEEP_BASELINE: default} | alternatives if alternatives else {}
    return Benchmark(make_inputs, implementations, upcasts_reference=False)
