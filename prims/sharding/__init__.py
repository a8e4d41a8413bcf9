"""Prims over tensors that lie on several ranks: DTensors, and local tensors with named axes."""

from . import rules  # which registers the interpreter for Sharded
from .scope import named_axes

__all__ = ["named_axes", "rules"]
