"""ResNet-50 for each runtime: how it is exported, and how a program would run it with no server."""

import sys
import warnings
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parents[1] / "examples/images"))
from resnet import resnet50

SHAPE = (3, 224, 224)
FILES = {"pytorch": "model.pt", "onnxruntime": "model.onnx", "tensorrt": "model.plan"}


def export(runtime, path, batch, pretrained):
    torch.manual_seed(0)
    net, example = resnet50(pretrained), torch.zeros(2, *SHAPE)
    with warnings.catch_warnings(action="ignore"):
        if runtime == "pytorch":
            torch.jit.trace(net, example).save(path)
            return
        names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "rows"}, "y": {0: "rows"}}}
        torch.onnx.export(net, (example,), path, dynamo=False, **names)
    if runtime == "tensorrt":
        path.write_bytes(_build_engine(path.read_bytes(), batch))


def _build_engine(onnx, batch):
    import tensorrt as trt

    builder = trt.Builder(logger := trt.Logger())
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    assert parser.parse(onnx), parser.get_error(0)
    profile, config = builder.create_optimization_profile(), builder.create_builder_config()
    profile.set_shape("x", (1, *SHAPE), (batch, *SHAPE), (batch, *SHAPE))
    config.add_optimization_profile(profile)
    return bytes(builder.build_serialized_network(network, config))


def load(runtime, path, x, on_gpu, threads):
    """Two functions that each run `x` once: from host memory to host memory, and with no copy and no wait.

    The second is None on a CPU, where they are the same.
    """
    return {"pytorch": _pytorch, "onnxruntime": _onnxruntime, "tensorrt": _tensorrt}[runtime](path, x, on_gpu, threads)


def _pytorch(path, x, on_gpu, threads):
    torch.set_num_threads(threads)
    device = "cuda" if on_gpu else "cpu"
    with warnings.catch_warnings(action="ignore"):
        net = torch.inference_mode()(torch.jit.load(path, map_location=device).forward)
    resident = torch.from_numpy(x).to(device)
    return lambda: net(torch.from_numpy(x).to(device)).cpu().numpy(), (lambda: net(resident)) if on_gpu else None


def _onnxruntime(path, x, on_gpu, threads):
    import onnxruntime as ort

    ort.disable_telemetry_events()
    if on_gpu:
        ort.preload_dlls()
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    provider = "CUDAExecutionProvider" if on_gpu else "CPUExecutionProvider"
    session = ort.InferenceSession(path, options, providers=[provider])
    assert provider in session.get_providers()
    binding = session.io_binding()
    if on_gpu:
        binding.bind_cpu_input("x", x)
        binding.bind_output("y", "cuda")
    return lambda: session.run(None, {"x": x})[0], (lambda: session.run_with_iobinding(binding)) if on_gpu else None


def _tensorrt(path, x, *_):
    import tensorrt as trt

    engine = trt.Runtime(trt.Logger()).deserialize_cuda_engine(path.read_bytes())
    context, stream = engine.create_execution_context(), torch.cuda.Stream()
    torch.cuda.set_stream(stream)
    given, scores = torch.from_numpy(x).cuda(), torch.empty(len(x), 1000, device="cuda")
    context.set_input_shape("x", x.shape)
    context.set_tensor_address("x", given.data_ptr())
    context.set_tensor_address("y", scores.data_ptr())

    def run():
        assert context.execute_async_v3(stream.cuda_stream)

    def run_with_copies():
        given.copy_(torch.from_numpy(x))
        run()
        return scores.cpu().numpy()

    return run_with_copies, run


def finish(on_gpu):
    if on_gpu:
        torch.cuda.synchronize()


def device_name(on_gpu):
    return torch.cuda.get_device_name() if on_gpu else "the CPU"
