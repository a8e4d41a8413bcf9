"""The mesh dimensions that may be named as axes. It is plain data, which Dynamo can guard."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from ...meta import refusal

type MeshAxis = tuple[str, int, int]  # the fields of a `layout.Axis`
type Scope = tuple[tuple[str, MeshAxis], ...]  # by name, outermost first


class _Current(threading.local):
    def __init__(self) -> None:
        self.scope: Scope = ()


current = _Current()


def mesh_axes(mesh: Any) -> list[MeshAxis]:
    if mesh.get_coordinate() is None:
        raise refusal(ValueError, f"this rank is not in {mesh}; call only on the ranks that are")
    dims = range(mesh.ndim)
    return [(mesh.get_group(d).group_name, mesh.size(d), mesh.get_local_rank(d)) for d in dims]


@contextlib.contextmanager
def within(scope: Scope) -> Iterator[None]:
    outer, current.scope = current.scope, scope
    try:
        yield
    finally:
        current.scope = outer


def named_axes(mesh: Any) -> contextlib.AbstractContextManager[None]:
    """Inside this block, an `axis` of `refs.numpy` may name a dimension of the DeviceMesh `mesh`.

    The reduction then runs over the local tensors of all the ranks along it. Blocks nest.

    >>> with prims.named_axes(mesh):  # doctest: +SKIP
    ...     refs.numpy.mean(local, axis=(0, "dp"))
    """
    names = getattr(mesh, "mesh_dim_names", None)
    if not names:
        raise refusal(
            ValueError,
            f"prims.named_axes(): {mesh!r} has no named dimensions; "
            "pass a DeviceMesh that was made with mesh_dim_names",
        )
    outer = [entry for entry in current.scope if entry[0] not in names]
    return within((*outer, *zip(names, mesh_axes(mesh), strict=True)))
