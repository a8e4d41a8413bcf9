"""The Triton implementation of `KernelBackend`."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...portable import Run
from ...scalar import Function
from ..interface import FusedReductionSpec, KernelSpec, ScanSpec, SelectSpec
from ..layout import resolve_lazy_view
from . import planning, runtime, select
from .config import VECTOR_BYTES, TritonConfig
from .program import KernelProgram
from .tiling import Tiling

type KernelConfig = Tiling | select.SelectPlan


@dataclass(frozen=True)
class TritonBackend:
    config: TritonConfig = TritonConfig()  # noqa: RUF009 - it is frozen

    def get_unavailable_reason(self) -> str | None:
        return runtime.get_unavailable_reason()

    def is_vectorized(self, function: Function) -> bool:
        return True

    def choose_config(self, spec: KernelSpec) -> KernelConfig | None:
        if isinstance(spec, SelectSpec):
            # The selection kernels contain inline PTX.
            return None if torch.version.hip else select.choose_plan(spec, self.config)
        return planning.choose_spec_tiling(spec, self.config)

    def generate(self, spec: KernelSpec, config: KernelConfig) -> KernelProgram:
        match spec, config:
            case FusedReductionSpec(), Tiling():
                return planning.generate_fused_reduction(spec, config, self.config)
            case ScanSpec(), Tiling():
                return planning.generate_scan(spec, config)
            case SelectSpec(), _ if not isinstance(config, Tiling):
                return select.generate_program(spec, config, self.config)
        raise TypeError(f"expected the config that choose_config gives for spec, but got {config}")

    def compile(self, program: KernelProgram) -> Run:
        return runtime.CompiledProgram(program)

    def launch(self, binary: Run, operands: Sequence[Tensor]) -> list[Tensor]:
        return binary(operands)

    def generate_program(self, spec: KernelSpec) -> KernelProgram | None:
        """Return the program for `spec` at its default config, or None if there is no kernel."""
        config = self.choose_config(spec)
        return None if config is None else self.generate(spec, config)

    def compile_kernel(self, spec: KernelSpec) -> Run | None:
        if self.choose_config(spec) is None:
            return None

        @functools.cache
        def get_binary(misalignments: tuple[int, ...]) -> Run:
            program = self.generate_program(replace(spec, misalignments=misalignments))
            assert program is not None, "alignment decided whether there is a kernel"
            return self.compile(program)

        def run(operands: Sequence[Tensor]) -> list[Tensor]:
            operands = [resolve_lazy_view(x) for x in operands]
            misalignments = tuple([x.data_ptr() % VECTOR_BYTES for x in operands])
            return self.launch(get_binary(misalignments), operands)

        return run
