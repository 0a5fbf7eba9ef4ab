"""Builds a TensorRT plan from an ONNX model."""

import time
from pathlib import Path
from typing import Any

from ....runtime.logs import log
from ....schemas.errors import LoadError
from .library import LOGGER, failure, start, take_errors, trt
from .recipe import Recipe


def build_plan(path: Path, recipe: Recipe) -> bytes:
    builder = start(trt.Builder)
    # The engine computes in the model's own types. From TensorRT 11 there is no other way.
    strongly_typed = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    network = builder.create_network(0 if strongly_typed is None else 1 << int(strongly_typed))
    # It owns the weights, so it must outlive the build.
    parser = trt.OnnxParser(network, LOGGER)
    if not parser.parse_from_file(str(path)):
        logged = take_errors()
        reasons = " | ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise LoadError(f"TensorRT {trt.__version__} cannot read {path}: {reasons or logged}")
    settings = builder.create_builder_config()
    if recipe.workspace_bytes:
        settings.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, recipe.workspace_bytes)
    _add_profiles(builder, network, settings, recipe)
    log.info("building a TensorRT engine, which can take minutes", path=str(path))
    started = time.monotonic()
    plan = builder.build_serialized_network(network, settings)
    if plan is None:
        raise failure(f"build an engine from {path}", LoadError)
    log.info("built a TensorRT engine", path=str(path), seconds=round(time.monotonic() - started, 1))
    return bytes(plan)


def _add_profiles(builder: Any, network: Any, settings: Any, recipe: Recipe) -> None:
    tensors = [network.get_input(index) for index in range(network.num_inputs)]
    inputs = {tensor.name: tuple(tensor.shape) for tensor in tensors}
    shape_tensors = {tensor.name for tensor in tensors if tensor.is_shape_tensor}
    for wanted in recipe.profiles(inputs, shape_tensors):
        profile = builder.create_optimization_profile()
        for name, allowed in wanted.ranges.items():
            if name in shape_tensors:
                profile.set_shape_input(name, *allowed)
            elif -1 in inputs[name]:
                profile.set_shape(name, *allowed)
        if settings.add_optimization_profile(profile) < 0:
            raise failure(f"build an engine whose {wanted}", LoadError)
