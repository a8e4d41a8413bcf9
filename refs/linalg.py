"""The refs that `torch.linalg` has."""

from .norms import powsum as _powsum
from .norms import vector_norm

__all__ = ["_powsum", "vector_norm"]
