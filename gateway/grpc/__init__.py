"""KServe v2 over gRPC. A call comes by `channel`, `http2` and `call` to `unary`, `stream` or `methods`."""
