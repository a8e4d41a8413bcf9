"""The thresholds that divide a GPU graph between our kernels and Inductor's."""

from dataclasses import dataclass

import torch

from ..meta import TensorLike
from ..prims.kernels import backends, triton


@dataclass(frozen=True, kw_only=True)
class GpuFusionConfig:
    # A smaller one-pass reduction, or a smaller map, takes the time of a launch in any kernel.
    min_elements: int = 2**17
    # Inductor unrolls a shorter row into a pointwise op, which fuses with all its neighbours.
    min_row_length: int = 8
    # Up to these lengths, Inductor keeps a row in registers from pass to pass.
    resident_inner_length: int = 1024
    resident_outer_length: int = 64
    # The cost of a further pass of one Monoid over such a row, as a fraction of a read.
    resident_pass_cost: float = 0.5
    # What Inductor's one pass costs beyond ours, as a fraction of a read.
    instruction_cost: float = 0.05
    # The bytes that a GPU moves in the time of one launch.
    launch_bytes: int = 2**23
    # A constant operand up to this size is computed at compile time.
    max_constant_elements: int = 2**14
    # A map of this many bytes is worth one more launch, for the values of its rows.
    large_map_bytes: int = 2**26
    # The nodes behind one value of a kernel. It bounds the compile time.
    max_term_nodes: int = 384


CONFIG = GpuFusionConfig()


def get_triton_backend(device: torch.device) -> triton.TritonBackend | None:
    backend = backends.get_backend(device)
    return backend if isinstance(backend, triton.TritonBackend) else None


def is_on_gpu(x: TensorLike) -> bool:
    """Return whether our kernels for `x` are Triton kernels."""
    return get_triton_backend(x.device) is not None


def get_cache_key() -> str:
    """Return the configs that decide which kernels are in Inductor's wrapper."""
    return repr((CONFIG, triton.BACKEND, backends.OVERRIDES))
