"""The oracle finds the bug in a Triton softmax that `assert_close` on `randn` passes.

Without a GPU the kernel runs in Triton's interpreter.
"""

import os

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

import triton  # noqa: E402
import triton.language as tl  # noqa: E402

from primrefs import oracle  # noqa: E402

ROWS, BLOCK = 32, 1024


@triton.jit
def softmax_kernel(
    x,
    y,
    count,
    length,
    row_stride,
    stride,
    TILES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    FIXED: tl.constexpr,
):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    top, total = tl.full((ROWS, 1), -float("inf"), tl.float32), tl.full((ROWS, 1), 0, tl.float32)
    for tile in range(TILES):
        places = tile * BLOCK + tl.arange(0, BLOCK)[None, :]
        inside = (rows < count) & (places < length)
        values = tl.load(x + rows * row_stride + places * stride, inside, other=-float("inf"))
        new_top = tl.maximum(top, tl.max(values, 1, keep_dims=True))
        # The bug: while every value so far is masked with -inf, this subtracts -inf from -inf.
        shift = tl.where(new_top == -float("inf"), 0.0, new_top) if FIXED else new_top
        total = total * tl.exp(top - shift) + tl.sum(tl.exp(values - shift), 1, keep_dims=True)
        top = new_top
    for tile in range(TILES):
        places = tile * BLOCK + tl.arange(0, BLOCK)[None, :]
        inside = (rows < count) & (places < length)
        values = tl.load(x + rows * row_stride + places * stride, inside)
        tl.store(y + rows * length + places, tl.exp(values - top) / total, inside)


def softmax(x, fixed):
    (count, length), y = x.shape, x.new_empty(x.shape)
    if x.numel():
        block = min(BLOCK, triton.next_power_of_2(length))
        launch = softmax_kernel[(triton.cdiv(count, ROWS),)]
        launch(x, y, count, length, *x.stride(), triton.cdiv(length, block), ROWS, block, fixed)
    return y


def check(fixed):
    # The interpreter is slow, so it is spared the most rows and the longest.
    sizes = {4: range(40), 3000: range(3001)} if DEVICE == "cpu" else None
    example = torch.randn(4, 3000, device=DEVICE)
    torch.testing.assert_close(softmax(example, fixed), example.softmax(-1))
    return oracle.check(lambda x: softmax(x, fixed), lambda x: x.softmax(-1), example, sizes=sizes)


if __name__ == "__main__":
    planted, repaired = check(fixed=False), check(fixed=True)
    print(f"With the bug: {planted}\n\nFixed: {repaired}")
    assert not planted.ok and repaired.ok
