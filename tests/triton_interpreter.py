"""Makes Triton's interpreter behave more like a GPU, and run fast enough to test with.

Import it only in a process that was started with TRITON_INTERPRET=1.
"""

import dataclasses
import math
from functools import partial

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter


def _permute_bytes(first, second, selector):
    pair = first.view(np.uint32) | second.view(np.uint32).astype(np.uint64) << 32
    return sum((pair >> 8 * (selector >> 4 * byte & 7) & 255) << 8 * byte for byte in range(4))


_LIBDEVICE = {
    **{name: getattr(np, name) for name in ["exp", "expm1", "log", "log1p", "sin", "cos", "tanh"]},
    **{name: getattr(np, name) for name in ["copysign", "fmod", "rint"]},
    "pow": np.power,
    "popc": lambda x: np.bitwise_count(x.view(np.uint32)),
    "atan2": np.arctan2,
    "erf": np.vectorize(math.erf, otypes=[float]),
}


def _tensor(data, dtype, is_block=True):
    kind = tl.block_type(dtype, list(data.shape)) if is_block else dtype
    return tl.tensor(interpreter.TensorHandle(data, dtype), kind)


def _elementwise(function):
    def call(*operands):
        data = function(*(x.handle.data for x in operands)).astype(operands[0].handle.data.dtype)
        return _tensor(data, operands[0].dtype, any(x.type.is_block() for x in operands))

    return call


def _combine(self, like, left, right):
    operands = [_tensor(data, x.dtype) for data, x in zip(left + right, like * 2, strict=True)]
    results = self.combine_fn.fn(*operands)
    results = results if isinstance(results, tuple) else (results,)
    return [np.broadcast_to(x.handle.data, left[0].shape) for x in results]


def _reduce_by_halves(self, operands):
    """As a GPU does: in a tree, and not in the order of the elements."""
    state = [np.moveaxis(x.handle.data, self.axis or 0, 0) for x in operands]
    state = [x.ravel() for x in state] if self.axis is None else state
    while half := len(state[0]) // 2:
        state = _combine(self, operands, [x[half:] for x in state], [x[:half] for x in state])
    state = [np.moveaxis(x, 0, self.axis or 0) if self.keep_dims else x[0] for x in state]
    return [self.to_tensor(data, x.dtype) for data, x in zip(state, operands, strict=True)]


def _scan_by_doubling(self, operands):
    state, gap = [np.moveaxis(x.handle.data, self.axis, 0) for x in operands], 1
    while gap < len(state[0]):
        later = _combine(self, operands, [np.roll(x, gap, 0) for x in state], state)
        state = [np.concatenate([x[:gap], y[gap:]]) for x, y in zip(state, later, strict=True)]
        gap *= 2
    state = [np.moveaxis(x, 0, self.axis) for x in state]
    return [self.to_tensor(data, x.dtype) for data, x in zip(state, operands, strict=True)]


def _convert_bfloat16(data, source, *_):
    """Rounds to nearest, where the interpreter truncates."""
    values = torch.from_numpy(data.copy())
    if source == tl.bfloat16:
        return values.view(torch.bfloat16).float().numpy()
    return values.bfloat16().view(torch.uint16).numpy()


def _checking_bounds(builder):
    """Fail a load or store outside the arguments' memory, which a GPU might let pass."""
    spans = []
    prepare = interpreter.GridExecutor._init_args_hst

    def note_spans(self, args, kwargs):
        tensors = [x for x in args if isinstance(x, torch.Tensor)]
        storages = [x.untyped_storage() for x in tensors]
        spans[:] = [(s.data_ptr(), s.data_ptr() + s.nbytes()) for s in storages]
        return prepare(self, args, kwargs)

    def checked(access, mask_index):
        def call(*args):
            reached = args[0].data[args[mask_index].data.astype(bool)]
            if reached.size:
                first, last = reached.min(), reached.max()
                assert any(low <= first and last < high for low, high in spans), "out of bounds"
            return access(*args)

        return call

    interpreter.GridExecutor._init_args_hst = note_spans
    builder.create_masked_load = checked(builder.create_masked_load, 1)
    builder.create_masked_store = checked(builder.create_masked_store, 2)


def _check_multiple_of(x, divisors):
    """Fail a false alignment hint on vector pointers, which on a GPU is a misaligned access."""
    if x.dtype.is_ptr() and len(x.shape) == 2:
        assert not (x.handle.data[:, 0] % int(divisors[1])).any(), "misaligned vector"
    return x


def _inline_asm(asm, constraints, args, *_):
    """Our kernels spell out a trap, a bitwise select, and an exp2 that flushes subnormals."""
    if "trap" in asm:
        assert (args[0].handle.data >= 0).all(), "trap"
        return args[0]
    if asm == "lop3.b32 $0, $1, $2, $3, 0xE4;":
        return _elementwise(lambda a, b, mask: a & mask | b & ~mask)(*args)
    assert asm.startswith("ex2.approx.ftz.f32")
    return _elementwise(lambda x: np.where(x < -126, 0, np.exp2(x)))(*args)


def install():
    np.seterr(all="ignore")
    for name, function in _LIBDEVICE.items():
        setattr(libdevice, name, _elementwise(function))
    libdevice.byte_perm = lambda x, y, s: _elementwise(partial(_permute_bytes, selector=s))(x, y)
    interpreter.ReduceOps.generic_reduce = _reduce_by_halves
    interpreter.ScanOps.generic_scan = _scan_by_doubling
    interpreter._convert_float = _convert_bfloat16
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False, debug=True)
    # Triton 3.6 propagates NaN here, and a GPU does not.
    builder.create_minnumf = lambda x, y: builder.binary_op(x, y, np.fmin)
    _checking_bounds(builder)
    # Triton patches its language anew at every call. Once serves, as this process never compiles.
    interpreter._patch_lang(install)
    interpreter._patch_lang(tl.standard.sum.fn)
    tl.inline_asm_elementwise, tl.multiple_of = _inline_asm, _check_multiple_of
    interpreter._patch_lang = lambda _: interpreter._LangPatchScope()
    # Triton 3.6 reads a loop's bound in a way that NumPy 2.4 refuses.
    tl.tensor.__index__ = lambda self: self.handle.data.item()
