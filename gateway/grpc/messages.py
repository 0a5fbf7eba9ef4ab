"""The messages of Triton's gRPC service."""

from ...schemas.protos import triton_protos

pb = triton_protos("service_pb2")
