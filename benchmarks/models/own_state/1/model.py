import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.sums = {}

    def execute(self, requests):
        responses = []
        for request in requests:
            total, key = pb_utils.get_input_tensor_by_name(request, "x").as_numpy().copy(), request.correlation_id()
            if not request.flags() & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START:
                total += self.sums[key]
            self.sums[key] = total
            responses.append(pb_utils.InferenceResponse([pb_utils.Tensor("y", total)]))
        return responses
