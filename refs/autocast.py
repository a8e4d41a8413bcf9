"""Autocast, which runs some reductions in float32: those that ATen gives an autocast kernel."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ..meta import dtypes
from ..prims import convert_element_type
from ..prims.torch_private import has_autocast_kernel


@functools.cache
def _is_listed(packets: tuple[Any, ...], device_type: str) -> bool:
    overloads = (getattr(packet, name) for packet in packets for name in packet.overloads())
    return any(has_autocast_kernel(overload, device_type) for overload in overloads)


def upcast(x: Any, packets: Sequence[Any]) -> Any:
    """An argument of one of the ATen ops `packets`, as autocast would hand it on."""
    if (
        isinstance(x, torch.Tensor)
        and x.dtype in dtypes.HALVES
        and _is_listed(tuple(packets), x.device.type)
        and torch.is_autocast_enabled(x.device.type)
    ):
        return convert_element_type(x, torch.float32)
    return x
