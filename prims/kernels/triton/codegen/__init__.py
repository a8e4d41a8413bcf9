"""Generates Triton source from a `KernelSpec` and its `Tiling`. It does not import Triton."""
