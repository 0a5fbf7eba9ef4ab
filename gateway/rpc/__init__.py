"""KServe v2 over gRPC."""

import os

# grpc reads these as it is imported. A gateway never forks, and a caller's broken connection is not worth a line.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
