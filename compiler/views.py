"""torch's views, copies and casts as prims, by name, for `trace`."""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from .. import prims
from ..meta import Shape, Size, TensorLike, canonical_dim, other_dims, reduced_shape, refusal, sizes
from ..prims.indexing import resized
from ..prims.movement import filled_with_size, spread
from ..refs.pipeline import broadcast_to, broadcast_together

VIEWS: dict[str, Callable[..., Any]] = {}

_IDENTITY = prims.Elementwise(lambda x: x)


def _view(*aliases: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        VIEWS.update(dict.fromkeys((function.__name__, *aliases), function))
        return function

    return register


def listed(args: Sequence[Any], **keyword: Any) -> Shape:
    """Sizes or dims, given one by one, as one sequence, or by keyword."""
    args = [*args, *keyword.values()]
    return tuple(args[0] if len(args) == 1 and isinstance(args[0], (tuple, list)) else args)


def _is(size: Size, number: int) -> bool:
    return sizes.known(size, "==", number)


def _with_inferred(shape: Shape, elements: Size) -> Shape:
    if not any(_is(size, -1) for size in shape):
        return shape
    rest = sizes.product(size for size in shape if not _is(size, -1))
    if _is(rest, 0) or sum(_is(size, -1) for size in shape) > 1:
        raise refusal(RuntimeError, f"the -1 in {shape} could be any size; write the size out")
    inferred = elements // rest
    return tuple(inferred if _is(size, -1) else size for size in shape)


@_view("view")
def reshape(input: TensorLike, *shape: Any, **keyword: Any) -> TensorLike:
    shape = listed(shape, **keyword)
    if any(isinstance(size, torch.dtype) for size in shape):
        raise NotImplementedError("view(dtype) cannot be decomposed into prims; convert with .to()")
    return prims.reshape(input, _with_inferred(shape, input.numel()))


@_view("view_as")
def reshape_as(input: TensorLike, other: TensorLike) -> TensorLike:
    return prims.reshape(input, other.shape)


@_view("ravel")
def flatten(input: TensorLike, start_dim: int = 0, end_dim: int = -1) -> TensorLike:
    start, stop = canonical_dim(start_dim, input.ndim), canonical_dim(end_dim, input.ndim) + 1
    if start >= stop:
        raise refusal(RuntimeError, f"start_dim {start_dim} comes after end_dim {end_dim}")
    shape = input.shape
    return prims.reshape(input, (*shape[:start], sizes.product(shape[start:stop]), *shape[stop:]))


@_view()
def unflatten(input: TensorLike, dim: int, sizes: Sequence[Size]) -> TensorLike:
    dim, shape = canonical_dim(dim, input.ndim), input.shape
    parts = _with_inferred(tuple(sizes), shape[dim])
    return prims.reshape(input, (*shape[:dim], *parts, *shape[dim + 1 :]))


@_view()
def squeeze(input: TensorLike, *dim: Any, **keyword: Any) -> TensorLike:
    given = listed(dim, **keyword) if dim or keyword else range(input.ndim)
    dims = [canonical_dim(d, input.ndim) for d in given]
    ones = [d for d in dims if input.ndim and _is(input.shape[d], 1)]
    return prims.reshape(input, reduced_shape(input.shape, ones))


@_view()
def unsqueeze(input: TensorLike, dim: int) -> TensorLike:
    dim = canonical_dim(dim, input.ndim + 1)
    return spread(input, (*input.shape[:dim], 1, *input.shape[dim:]), (dim,))


@_view()
def permute(input: TensorLike, *dims: Any, **keyword: Any) -> TensorLike:
    return prims.transpose(input, [canonical_dim(d, input.ndim) for d in listed(dims, **keyword)])


@_view("swapaxes", "swapdims")
def transpose(input: TensorLike, dim0: int, dim1: int) -> TensorLike:
    a, b = canonical_dim(dim0, input.ndim), canonical_dim(dim1, input.ndim)
    return prims.transpose(input, [{a: b, b: a}.get(d, d) for d in range(input.ndim)])


@_view("moveaxis")
def movedim(input: TensorLike, source: Any, destination: Any) -> TensorLike:
    sources, places = (
        [canonical_dim(d, input.ndim) for d in listed([dims])] for dims in (source, destination)
    )
    order = list(other_dims(sources, input.ndim))
    for place, dim in sorted(zip(places, sources, strict=True)):
        order.insert(place, dim)
    return prims.transpose(input, order[: input.ndim])


@_view("T")
def t(input: TensorLike) -> TensorLike:
    return prims.transpose(input, range(input.ndim)[::-1])


@_view("broadcast_to")
def expand(input: TensorLike, *size: Any, **keyword: Any) -> TensorLike:
    shape = listed(size, **keyword)
    if len(shape) < input.ndim or any(_is(s, -1) for s in shape[: len(shape) - input.ndim]):
        raise refusal(RuntimeError, f"{input.shape} cannot become {shape}; give each dim a size")
    kept = (input.shape[d] if _is(s, -1) else s for d, s in enumerate(shape, -len(shape)))
    return broadcast_to(input, tuple(kept))


@_view()
def narrow(input: TensorLike, dim: int, start: Size, length: Size) -> TensorLike:
    dim = canonical_dim(dim, input.ndim)
    return prims.slice(input, dim, _from_front(start, input.shape[dim]), length)


def _from_front(index: Size, size: Size) -> Size:
    return index + size if sizes.known(index, "<=", -1) else index


@_view()
def select(input: TensorLike, dim: int, index: Size) -> TensorLike:
    size = input.shape[canonical_dim(dim, input.ndim)]
    if sizes.known(size, "<=", index) or sizes.known(index + size, "<=", -1):
        raise refusal(IndexError, f"index {index} is out of bounds for dim {dim} of {input.shape}")
    return squeeze(narrow(input, dim, index, 1), dim)


def _along(input: TensorLike, dim: int, places: TensorLike) -> TensorLike:
    shape = resized(input.shape, dim, places.shape[0])
    return prims.gather(input, prims.broadcast_in_dim(places, shape, (dim,)), dim)


def _sliced(input: TensorLike, dim: int, index: slice) -> TensorLike:
    size, step = input.shape[dim], 1 if index.step is None else index.step
    if step <= 0:
        raise refusal(ValueError, f"the step must be positive, but got {step}; use flip")
    if any(isinstance(x, sympy.Basic) for x in (size, index.start, index.stop)):
        # Bounds are not clamped to a symbol: that they fit becomes a constraint.
        start = _from_front(index.start or 0, size)
        stop = size if index.stop is None else _from_front(index.stop, size)
        sizes.require(stop, ">=", start, IndexError, lambda: f"{index} ends before it starts")
    else:
        start, stop, _ = index.indices(size)
        stop = max(start, stop)
    kept = prims.slice(input, dim, start, stop - start)
    if step == 1:
        return kept
    places = prims.iota(input, (stop - start + step - 1) // step)
    return _along(kept, dim, prims.map(lambda place: place * step, places))


@_view()
def getitem(input: TensorLike, index: Any) -> TensorLike:
    entries = index if isinstance(index, tuple) else (index,)
    named = sum(entry is not None and entry is not ... for entry in entries)
    if named > input.ndim:
        raise refusal(IndexError, f"{named} indices are too many for shape {tuple(input.shape)}")
    dim, skipped = 0, input.ndim - named
    for entry in entries:
        if entry is ...:
            dim += skipped
        elif entry is None:
            input, dim = unsqueeze(input, dim), dim + 1
        elif isinstance(entry, slice):
            input, dim = input if entry == slice(None) else _sliced(input, dim, entry), dim + 1
        elif isinstance(entry, sympy.Basic):
            input = select(input, dim, entry)
        elif isinstance(entry, numbers.Integral) and not isinstance(entry, bool):
            input = select(input, dim, int(entry))
        else:
            raise NotImplementedError(
                f"indexing by {entry!r} cannot be decomposed into prims; use gather or where"
            )
    return input


@_view()
def flip(input: TensorLike, *dims: Any, **keyword: Any) -> TensorLike:
    for given in listed(dims, **keyword) if input.ndim else ():
        size = input.shape[dim := canonical_dim(given, input.ndim)]
        ends = filled_with_size(input, (size,), size - 1), prims.iota(input, size)
        input = _along(input, dim, prims.map(lambda last, place: last - place, *ends))
    return input


@_view()
def gather(input: TensorLike, dim: int, index: TensorLike) -> TensorLike:
    dim = canonical_dim(dim, input.ndim)
    if index.ndim != input.ndim:
        raise refusal(RuntimeError, f"the index has {index.ndim} dim(s); give it {input.ndim}")
    for other in other_dims((dim,), input.ndim):
        if not sizes.known(input.shape[other], "==", index.shape[other]):
            input = prims.slice(input, other, 0, index.shape[other])
    return prims.gather(input, index.long() if index.dtype == torch.int32 else index, dim)


@_view()
def take_along_dim(input: TensorLike, indices: TensorLike, dim: int | None = None) -> TensorLike:
    if dim is None:
        input, indices, dim = flatten(input), flatten(indices), 0
    dim, pair = canonical_dim(dim, input.ndim), (input, indices)
    rows = sizes.broadcast_shapes(*(resized(x.shape, dim, 1) for x in pair))
    input, indices = (broadcast_to(x, resized(rows, dim, x.shape[dim])) for x in pair)
    return prims.gather(input, indices, dim)


@_view("concat", "concatenate")
def cat(tensors: Sequence[TensorLike], dim: int = 0) -> TensorLike:
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in tensors])
    return prims.concatenate([to(x, dtype) for x in tensors], canonical_dim(dim, tensors[0].ndim))


@_view()
def stack(tensors: Sequence[TensorLike], dim: int = 0) -> TensorLike:
    return cat([unsqueeze(x, dim) for x in tensors], dim)


def _fixed_size(input: TensorLike, dim: int) -> int:
    size = input.shape[canonical_dim(dim, input.ndim)]
    if isinstance(size, sympy.Basic):
        raise refusal(NotImplementedError, f"the number of parts hangs on {size}; take slices")
    return size


@_view()
def unbind(input: TensorLike, dim: int = 0) -> tuple[TensorLike, ...]:
    return tuple(select(input, dim, index) for index in range(_fixed_size(input, dim)))


@_view("split_with_sizes")
def split(input: TensorLike, split_size: Any, dim: int = 0) -> tuple[TensorLike, ...]:
    lengths, size = split_size, input.shape[canonical_dim(dim, input.ndim)]
    if not isinstance(lengths, (tuple, list)):
        starts = range(0, _fixed_size(input, dim) or 1, split_size)
        lengths = [min(split_size, size - start) for start in starts]
    sizes.require(
        sum(lengths), "==", size, RuntimeError, lambda: f"{lengths} must add up to {size}"
    )
    return tuple(narrow(input, dim, sum(lengths[:i]), n) for i, n in enumerate(lengths))


@_view()
def chunk(input: TensorLike, chunks: int, dim: int = 0) -> tuple[TensorLike, ...]:
    size = _fixed_size(input, dim)
    return split(input, -(-size // chunks) or [0] * chunks, dim)


@_view("type", "type_as")
def to(input: TensorLike, *args: Any, dtype: Any = None, copy: bool = False, **_: Any) -> Any:
    """Devices and memory formats change no value, and are passed over."""
    for given in args:
        dtype = given if isinstance(given, torch.dtype) else getattr(given, "dtype", dtype)
    if dtype in (None, input.dtype):
        return input.clone() if copy else input
    return prims.convert_element_type(input, dtype)


@_view()
def contiguous(input: TensorLike, **_: Any) -> TensorLike:
    return input if input.is_contiguous() else prims.map(_IDENTITY, input, contiguous=True)


VIEWS.update(
    {
        name: functools.partial(to, dtype=getattr(torch, name))
        for name in ("bool", "short", "int", "long", "half", "bfloat16", "float", "double")
    },
    mT=lambda input: transpose(input, -2, -1),
    clone=lambda input, **_: prims.map(_IDENTITY, input),
    expand_as=lambda input, other: broadcast_to(input, other.shape),
    broadcast_tensors=broadcast_together,
    data=lambda input: input.detach(),
    numel=lambda input: input.numel(),
    itemsize=lambda input: input.dtype.itemsize,
    element_size=lambda input: input.dtype.itemsize,
    is_cpu=lambda input: input.device.type == "cpu",
    is_cuda=lambda input: input.device.type == "cuda",
    is_floating_point=lambda input: input.dtype.is_floating_point,
    is_complex=lambda input: input.dtype.is_complex,
)
