"""Turns a Program into the implementations that are timed against one another."""

import types
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .programs import Function, Inputs, Program


@dataclass(frozen=True)
class Benchmark:
    make_inputs: Callable[[], Inputs]
    implementations: dict[str, Function]  # the first gives the expected result
    upcasts_reference: bool = True  # whether it does so from float32 copies of half inputs


def compile_function(function: Function, backend: str) -> Function:
    """Compile a new code object, since Dynamo caches by code object and limits each one's cache."""

    def call(*inputs: Tensor | nn.Module) -> object:
        return function(*inputs)

    clone = types.FunctionType(call.__code__.replace(), globals(), closure=call.__closure__)
    return torch.compile(clone, backend=backend, dynamic=False)


def add_backward(function: Function) -> Function:
    """Return a function of the inputs and `grad_output`, to the output and the gradients."""

    def run_step(*arguments: Tensor) -> tuple[Tensor, ...]:
        *inputs, grad_output = arguments
        output = function(*inputs)
        if isinstance(inputs[0], nn.Module):
            # The embedding's gradient depends on the backward of every layer.
            return output, torch.autograd.grad(output, [*inputs[0].parameters()], grad_output)[0]
        leaves = [x for x in inputs if x.requires_grad]
        return output, *torch.autograd.grad(output, leaves, grad_output)

    return run_step


def make_benchmark(program: Program, device: str) -> Benchmark:
    def make_inputs() -> Inputs:
        inputs = program.make_inputs(device)
        if not program.is_training:
            return inputs
        with torch.no_grad():
            return *inputs, torch.randn_like(program.function(*inputs))

    implementations = {"eager": program.function}
    for backend in ("inductor", "primrefs"):
        implementations[backend] = compile_function(program.function, backend)
    if program.direct_function:
        implementations["direct"] = program.direct_function
    if program.is_training:
        implementations = {name: add_backward(x) for name, x in implementations.items()}
    return Benchmark(make_inputs, implementations)
