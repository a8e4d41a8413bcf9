"""Training steps of real models through the backend, checked against eager and float64.

python examples/real_models.py [distilgpt2] [t5] [resnet]

Needs `pip install transformers`, and downloads the models from huggingface.co.
"""

import sys

import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
)

ENGLISH = ["Every reduction is written once.", "The house is wonderful, and the garden is small."]
GERMAN = ["Jede Reduktion steht einmal da.", "Das Haus ist wunderbar, und der Garten ist klein."]


def next_token_loss(logits, labels, **_):
    """The model's own loss casts to float32, which would spoil the run in float64."""
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def distilgpt2():
    """In evaluation mode, since runs with dropout cannot be compared."""
    name = "distilbert/distilgpt2"
    model = AutoModelForCausalLM.from_pretrained(name).eval()
    model.loss_function = next_token_loss
    text = AutoTokenizer.from_pretrained(name)(" ".join(ENGLISH * 12), return_tensors="pt")
    tokens = text.input_ids[0, :128].view(2, 64)
    return model, {"input_ids": tokens, "labels": tokens, "use_cache": False}


def t5():
    """In evaluation mode too."""
    name = "google-t5/t5-small"
    prompts = [f"translate English to German: {text}" for text in ENGLISH]
    tokenizer = AutoTokenizer.from_pretrained(name)
    batch = tokenizer(prompts, text_target=GERMAN, padding=True, return_tensors="pt")
    return AutoModelForSeq2SeqLM.from_pretrained(name).eval(), {**batch, "use_cache": False}


def resnet():
    """In training mode, where batch norm reduces over the batch."""
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").train()
    return model, {"pixel_values": torch.randn(4, 3, 96, 96), "labels": torch.arange(4)}


def step(forward, model, batch):
    model.zero_grad()
    output = forward(**batch)
    output.loss.backward()
    gradients = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    return {"logits": output.logits, "loss": output.loss, "gradients": gradients}


def distance(got, expected):
    return ((got - expected).abs().max() / expected.abs().max()).item()


def check(model, batch):
    # Dynamo alone decides on graph breaks, so its "eager" backend has as many as stock.
    stock, backend = CompileCounterWithBackend("eager"), CompileCounterWithBackend("primrefs")
    eager = step(model, model, batch)
    torch.compile(model, backend=stock)(**batch)
    torch.compiler.reset()
    ours = step(torch.compile(model, backend=backend), model, batch)
    torch.compiler.reset()
    print(f"  graphs: {backend.frame_count}, and {stock.frame_count} without the backend")
    assert backend.frame_count == stock.frame_count

    if "pixel_values" in batch:
        batch = batch | {"pixel_values": batch["pixel_values"].double()}
    exact = step(model.double(), model, batch)
    print("  largest difference, over the largest value:")
    for name in exact:
        errors = [distance(run[name], exact[name]) for run in (ours, eager)]
        print(
            f"    {name:9}  ours from eager {distance(ours[name], eager[name]):.1e};"
            f"  from float64, ours {errors[0]:.1e} and eager {errors[1]:.1e}"
        )
        assert errors[0] <= max(2 * errors[1], 1e-6)


if __name__ == "__main__":
    models = {"distilgpt2": distilgpt2, "t5": t5, "resnet": resnet}
    if unknown := set(sys.argv[1:]) - set(models):
        sys.exit(f"there is no model {unknown.pop()!r}; use {', '.join(models)}")
    for name in sys.argv[1:] or models:
        print(name)
        torch.manual_seed(0)
        check(*models[name]())
