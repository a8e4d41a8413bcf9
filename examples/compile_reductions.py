"""The main job: one function through stock PyTorch and through `backend="primrefs"`."""

import functools

import torch

from primrefs.tools.bench.timing import measure_copy_bandwidth, race, read_bandwidth

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHAPE = (32768, 4096) if DEVICE == "cuda" else (2048, 4096)  # on a GPU, 10 times the L2 cache


def column_statistics(x):
    return x.std(0), x.norm(dim=0), x.logsumexp(0), x.nanmean(0), x.argmax(0)


def main():
    contenders = {
        "eager": column_statistics,
        "inductor": torch.compile(column_statistics),
        "primrefs": torch.compile(column_statistics, backend="primrefs"),
    }
    torch.manual_seed(0)
    x = torch.randn(SHAPE, device=DEVICE)
    x[:, 0] = 0
    x[:2, 0] = torch.tensor([3e25, 4e25])
    device_name = torch.cuda.get_device_name() if DEVICE == "cuda" else "the CPU"
    size = f"{SHAPE[0]} x {SHAPE[1]}"
    print(f"Compiling five column statistics of a {size} tensor for {device_name} ...", flush=True)
    results = {name: run(x) for name, run in contenders.items()}
    exact = column_statistics(x.double())
    torch.testing.assert_close(results["primrefs"], exact, check_dtype=False, rtol=1e-5, atol=1e-7)

    if DEVICE == "cuda":
        peak_name, peak_bandwidth = "copy", measure_copy_bandwidth(DEVICE)
    else:
        peak_name, peak_bandwidth = "row sum", read_bandwidth(DEVICE)
    seconds = race({name: functools.partial(run, x) for name, run in contenders.items()}, DEVICE)
    print(f"\n{'':10}{'norm of [3e25, 4e25]':>22}{'time':>12}{'input bandwidth':>18}")
    for name, (_, norms, *_) in results.items():
        bandwidth = x.nbytes / seconds[name]
        print(f"{name:10}{norms[0]:22.4g}{seconds[name] * 1e3:9.3f} ms{bandwidth / 1e9:13.1f} GB/s")
    print(f"{f'eager {peak_name}':44}{peak_bandwidth / 1e9:13.1f} GB/s")
    ratio = min(seconds["eager"], seconds["inductor"]) / seconds["primrefs"]
    print(f"\nprimrefs agrees with float64, at {ratio:.1f}x the faster of eager and Inductor.")


if __name__ == "__main__":
    main()
