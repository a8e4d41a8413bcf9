"""Whole jobs that are heavy in reductions. `JOBS[name](scale)` gives a function and its inputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

type Job = tuple[Callable[..., Any], tuple[Tensor, ...]]

JOBS: dict[str, Callable[[float], Job]] = {}
_VOCABULARY = 50257


def _job(make: Callable[[float], Job]) -> Callable[[float], Job]:
    JOBS[make.__name__] = make
    return make


def _at_least_single(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _randn(scale: float, batch: int, *rest: int) -> Tensor:
    return torch.randn(max(2, int(batch * scale)), *rest)


@_job
def token_entropy(scale: float) -> Job:
    def run(logits: Tensor, tokens: Tensor) -> Any:
        logp = logits - logits.logsumexp(-1, keepdim=True)
        return logp.gather(-1, tokens), -(logp.exp() * logp).sum(-1)

    logits = 3 * _randn(scale, 127, _VOCABULARY) - 20
    return run, (logits, torch.randint(_VOCABULARY, (len(logits), 1)))


@_job
def greedy_topk(scale: float) -> Job:
    def run(logits: Tensor, banned: Tensor) -> Any:
        scores = logits.masked_fill(banned, -torch.inf)
        best, ids = scores.topk(50)
        return scores.argmax(-1), (best / 0.7).softmax(-1), ids

    return run, (3 * _randn(scale, 96, _VOCABULARY), torch.rand(_VOCABULARY) < 0.01)


@_job
def percentile_clip(scale: float) -> Job:
    def run(weights: Tensor) -> Any:
        limit = weights.abs().quantile(0.999, dim=1, keepdim=True)
        return weights.clamp(-limit, limit), limit

    return run, (_randn(scale, 768, 3072) ** 3,)


@_job
def missing_data_statistics(scale: float) -> Job:
    def run(kelvin: Tensor) -> Any:
        missing, mean = kelvin.isnan(), kelvin.nanmean(0)
        count = (~missing).sum(0)
        std = ((kelvin - mean).square().nansum(0) / (count - 1)).sqrt()
        return count, mean, std, kelvin.masked_fill(missing, -torch.inf).amax(0)

    kelvin = 288 + 8 * _randn(scale, 365, 91, 181)
    return run, (kelvin.masked_fill(torch.rand(kelvin.shape) < 0.1, torch.nan),)


@_job
def masked_mean_pool(scale: float) -> Job:
    def run(states: Tensor, mask: Tensor) -> Any:
        total = (states * mask[..., None]).sum(1, dtype=_at_least_single(states))
        mean = total / mask.sum(1, keepdim=True).clamp_min(1)
        return mean / mean.norm(dim=-1, keepdim=True)

    states = _randn(scale, 61, 317, 768).bfloat16()
    return run, (states, torch.arange(317) < torch.randint(5, 318, (len(states), 1)))


@_job
def channel_statistics(scale: float) -> Job:
    return lambda images: torch.std_mean(images, (0, 2, 3)), (_randn(scale, 37, 3, 299, 299) + 1,)


@_job
def gradient_health(scale: float) -> Job:
    def run(*gradients: Tensor) -> Any:
        def each(statistic: Callable[[Tensor], Tensor]) -> Tensor:
            return torch.stack([statistic(gradient) for gradient in gradients])

        return (
            each(lambda g: g.norm(dtype=_at_least_single(g))).norm(),
            each(lambda g: g.abs().amax()).amax(),
            each(lambda g: (g == 0).sum()).sum(),
            each(lambda g: g.isfinite().all()).all(),
        )

    shapes = [(768, 2304), (768, 768), (768, 3072), (3072, 768), (3072,), (768,)]
    return run, tuple((1e-3 * _randn(scale, *shape)).bfloat16() for shape in shapes)


@_job
def max_drawdown(scale: float) -> Job:
    def run(log_returns: Tensor) -> Any:
        level = log_returns.cumsum(0)
        return 1 - (level - level.cummax(0).values).amin(0).exp()

    return run, (0.015 * _randn(scale, 2517, 1503),)


@_job
def kmeans_assignment(scale: float) -> Job:
    def run(points: Tensor, centroids: Tensor) -> Any:
        distance, labels = (points[:, None] - centroids).square().sum(-1).min(1)
        return labels, distance.sum()

    centroids, noise = 2 * torch.randn(17, 50), _randn(scale, 60013, 50)
    return run, (centroids[torch.randint(17, (len(noise),))] + noise, centroids)


@_job
def residual_layer_norm(scale: float) -> Job:
    def run(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Any:
        hidden = x + residual
        return functional.layer_norm(hidden, (768,), weight, bias), hidden

    inputs = [_randn(scale, 11, 509, 768), _randn(scale, 11, 509, 768), *torch.randn(2, 768)]
    return run, tuple(x.bfloat16() for x in inputs)
