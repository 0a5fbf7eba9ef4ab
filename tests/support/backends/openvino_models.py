"""Exports small OpenVINO models into a repository."""

import numpy as np

from support.models import write_model


def framework():
    """Only the backend imports OpenVINO with its telemetry turned off."""
    from inferfleet.workers.backends.openvino import ov

    return ov


def ir_model(repository, name, inputs, forward, config=None, layout=None):
    """`inputs` maps names to a type and a shape. `forward` is given the opset and them, and returns named nodes."""
    ov, folder = framework(), write_model(repository, name, config, {})
    parameters = [
        ov.opset13.parameter(ov.PartialShape(shape), getattr(ov.Type, kind), name=key)
        for key, (kind, shape) in inputs.items()
    ]
    outputs = forward(ov.opset13, *parameters)
    model = ov.Model(list(outputs.values()), parameters)
    for port, names in zip(model.outputs, outputs, strict=True):
        port.tensor.set_names(set(names.split()))
    for node in (*model.get_parameters(), *model.get_results()) if layout else ():
        node.set_layout(ov.Layout(layout))
    ov.save_model(model, folder / "1/model.xml", compress_to_fp16=False)
    return folder


def small_weights():
    random = np.random.default_rng(0)
    return [random.normal(0, 0.5, shape).astype("f4") for shape in ((4, 16), (16, 16), (16, 4))]


def small_network(ops, x):
    for weights, activation in zip(small_weights(), (ops.relu, ops.tanh, None), strict=True):
        x = ops.matmul(x, weights, False, False)
        x = activation(x) if activation else x
    return {"y": x}


def export_small(repository, name):
    """Returns a function from x to OpenVINO's own y."""
    folder = ir_model(repository, name, {"x": ("f32", [-1, 4])}, small_network, layout="NC")
    compiled = framework().Core().compile_model(folder / "1/model.xml", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda x: compiled(x)["y"]
