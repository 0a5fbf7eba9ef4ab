"""Writes PyTorch models into a repository. Importing it imports PyTorch, so do that only where it is needed."""

import io
import textwrap
import warnings

import torch

from support.models import write_model


def tensors(side, *names, kind="FP32", dims="-1"):
    return "".join(f'{side} {{ name: "{name}" data_type: TYPE_{kind} dims: [ {dims} ] }}\n' for name in names)


def saved(save, program):
    save(program, buffer := io.BytesIO())
    return buffer.getvalue()


def script_model(repository, name, config, source):
    """`source` is its forward method, in TorchScript."""
    with warnings.catch_warnings(action="ignore"):
        # Modules of one class would share their methods.
        module = torch.jit.script(type("Model", (torch.nn.Module,), {})())
        module.define(textwrap.dedent(source) + "\n")
        return write_model(repository, name, config, {"model.pt": saved(torch.jit.save, module)})


def traced_model(repository, name, config, module, *examples):
    with warnings.catch_warnings(action="ignore"):
        traced = torch.jit.trace(module.eval(), examples)
        return write_model(repository, name, config, {"model.pt": saved(torch.jit.save, traced)})


def exported_model(repository, name, config, module, *examples, **options):
    program = torch.export.export(module.eval(), examples, **options)
    return write_model(repository, name, config, {"model.pt2": saved(torch.export.save, program)})


def perceptron():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.LayerNorm(16), torch.nn.GELU(), torch.nn.Linear(16, 4))


def export_small(repository, name):
    """Returns the function that it computes."""
    config = "max_batch_size: 8 dynamic_batching {}" + tensors("input", "x", dims=4) + tensors("output", "y", dims=4)
    traced_model(repository, name, config, module := perceptron(), torch.ones(2, 4))
    return lambda x: module(torch.tensor(x)).detach().numpy()
