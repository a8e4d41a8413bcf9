"""Statistics of a table that no rank holds whole.

torchrun --nproc-per-node 3 --master-addr 127.0.0.1 examples/sharded.py
"""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from primrefs import prims, refs


def show(label, value):
    if dist.get_rank() == 0:
        print(f"{label:<24}{value}")


def main():
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("dp",))
    rank = dist.get_rank()
    torch.manual_seed(rank)

    # A DTensor goes to any ref. Indices count rows of the whole table.
    table = DTensor.from_local(torch.randn(5_000, 2) + rank, mesh, [Shard(0)]).requires_grad_()
    show("variance", refs.var(table, dim=0).full_tensor().tolist())
    show("row of the maximum", refs.argmax(table, dim=0).full_tensor().tolist())
    show("90th percentile", refs.quantile(table, 0.9, dim=0).full_tensor().tolist())
    refs.logsumexp(table, dim=(0, 1)).backward()
    show("logsumexp: total slope", refs.sum(table.grad).full_tensor().item())

    # Plain tensors may have any lengths. Rank 0 has no rows at all.
    rows = torch.full((2 * rank, 2), float(rank))
    with prims.named_axes(mesh):
        show("mean of uneven batches", refs.numpy.mean(rows, axis=(0, "dp")).tolist())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
