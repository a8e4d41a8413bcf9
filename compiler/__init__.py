"""The decomposition table, the `torch.compile` backend, and tracing to prims."""

from .graph import Graph
from .table import decompositions
from .tracing import trace

__all__ = ["Graph", "decompositions", "trace"]
