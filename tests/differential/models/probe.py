"""Runs the method that its input names, and returns as JSON what that saw of the Python backend."""

import asyncio
import json
import os

import numpy as np
import triton_python_backend_utils as pb_utils
from beside import GREETING

ROW = np.array([[1, 2, 3, 4]], np.int32)


def add_request(model="add", a=ROW, outputs=("sum", "difference"), **options):
    inputs = [pb_utils.Tensor("a", a), pb_utils.Tensor("b", ROW)]
    return pb_utils.InferenceRequest(model_name=model, requested_output_names=list(outputs), inputs=inputs, **options)


def count_request(n, **options):
    inputs = [pb_utils.Tensor("n", np.array([[n]], np.int32))]
    return pb_utils.InferenceRequest(model_name="count", requested_output_names=["i"], inputs=inputs, **options)


def seen(response):
    if response.has_error():
        return {"error": response.error().message()}
    return {tensor.name(): tensor.as_numpy().tolist() for tensor in response.output_tensors()}


def is_refused(attempt):
    try:
        attempt()
    except pb_utils.TritonModelException:
        return True
    return False


class TritonPythonModel:
    def initialize(self, args):
        self.args = args
        self.counters = pb_utils.MetricFamily(
            name="probe_total", description="Probes", kind=pb_utils.MetricFamily.COUNTER
        )
        self.gauges = pb_utils.MetricFamily(name="probe_level", description="A level", kind=pb_utils.MetricFamily.GAUGE)
        self.counter, self.gauge = (family.Metric(labels={"model": "probe"}) for family in (self.counters, self.gauges))

    async def execute(self, requests):
        return [await self.answer(request) for request in requests]

    async def answer(self, request):
        name = pb_utils.get_input_tensor_by_name(request, "name").as_numpy().item().decode()
        result = getattr(self, name)(request)
        result = await result if asyncio.iscoroutine(result) else result
        if isinstance(result, pb_utils.InferenceResponse):
            return result
        return pb_utils.InferenceResponse([pb_utils.Tensor("json", np.array([json.dumps(result).encode()], object))])

    def arguments(self, request):
        config, folder = json.loads(self.args["model_config"]), self.args["model_repository"]
        place = {"model_repository": os.path.basename(folder), "model_dir": os.path.basename(pb_utils.get_model_dir())}
        return {**self.args, "model_config": config, **place}

    def request(self, request):
        return {
            "id": request.request_id(),
            "correlation_id": request.correlation_id(),
            "flags": request.flags(),
            "outputs": list(request.requested_output_names()),
            "parameters": json.loads(request.parameters()),
            "is_cancelled": request.is_cancelled(),
        }

    def imported(self, request):
        return GREETING

    def error(self, request):
        code = getattr(pb_utils.TritonError, json.loads(request.parameters())["code"])
        return pb_utils.InferenceResponse(error=pb_utils.TritonError("as asked", code))

    def exception(self, request):
        raise pb_utils.TritonModelException("as asked")

    def logger(self, request):
        logger = pb_utils.Logger
        calls = [logger.log, logger.log_info, logger.log_warn, logger.log_error, logger.log_verbose]
        return [*(call("probed") for call in calls), logger.log("probed", logger.WARNING)]

    def conversions(self, request):
        names = [
            "BOOL",
            "UINT8",
            "UINT16",
            "UINT32",
            "UINT64",
            "INT8",
            "INT16",
            "INT32",
            "INT64",
            "FP16",
            "FP32",
            "FP64",
        ]
        kinds = [pb_utils.triton_string_to_numpy(f"TYPE_{name}") for name in (*names, "STRING")]
        packed = pb_utils.serialize_byte_tensor(np.array([b"a", b"", b"bc"], object))
        return {
            "dtypes": [np.dtype(kind).name for kind in kinds],
            # Triton 2.51 gives None for BOOL.
            "codes": [pb_utils.numpy_to_triton_type(kind) for kind in kinds[1:]],
            "packed": list(packed),
            "unpacked": [text.decode() for text in pb_utils.deserialize_bytes_tensor(packed)],
            "absent": [pb_utils.get_input_tensor_by_name(request, "absent")],
        }

    def dlpack(self, request):
        array = np.arange(6, dtype=np.float32).reshape(2, 3)
        tensor = pb_utils.Tensor("t", array)
        # A numpy array as the source kills Triton's stub.
        copies = [pb_utils.Tensor.from_dlpack("u", source) for source in (tensor, tensor.to_dlpack())]
        return {
            "to numpy": np.from_dlpack(tensor).tolist(),
            "device": [int(part) for part in tensor.__dlpack_device__()],
            "from": [[copy.name(), list(copy.shape()), copy.is_cpu(), copy.as_numpy().tolist()] for copy in copies],
        }

    def refuses_strings_as_dlpack(self, request):
        return is_refused(pb_utils.Tensor("t", np.array([b"a"], object)).to_dlpack)

    def refuses_strided_dlpack(self, request):
        return is_refused(lambda: pb_utils.Tensor.from_dlpack("t", np.ones((2, 3)).T))

    def metrics(self, request):
        self.counter.increment(2.5)
        self.gauge.set(7)
        self.gauge.increment(-2)
        return [self.counter.value(), self.gauge.value()]

    def nested(self, request):
        return seen(add_request().exec())

    def nested_version_and_subset(self, request):
        return seen(add_request(outputs=["sum"], model_version=1).exec())

    def nested_ensemble(self, request):
        return seen(add_request("branches", outputs=["left", "right"]).exec())

    async def nested_together(self, request):
        return list(map(seen, await asyncio.gather(*(add_request(a=ROW * i).async_exec() for i in range(5)))))

    def nested_stream(self, request):
        return list(map(seen, count_request(3).exec(decoupled=True)))

    def nested_empty_stream(self, request):
        return list(map(seen, count_request(0).exec(decoupled=True)))

    def nested_stream_ended_with_its_last(self, request):
        return list(map(seen, count_request(2, parameters={"ending": "with the last"}).exec(decoupled=True)))

    async def nested_async_stream(self, request):
        return list(map(seen, await count_request(2).async_exec(decoupled=True)))

    def nested_sequence(self, request):
        def step(flags):
            inputs = [pb_utils.Tensor("x", ROW)]
            return pb_utils.InferenceRequest(
                model_name="tally", requested_output_names=["total"], inputs=inputs, correlation_id=77, flags=flags
            )

        flags = [pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START, 0, pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END]
        return [seen(step(flag).exec()) for flag in flags]

    def nested_refusal(self, request):
        return seen(add_request(a=-ROW).exec())

    def nested_unknown_model(self, request):
        return seen(add_request("absent").exec())

    def nested_stream_as_one(self, request):
        return seen(count_request(2).exec())
