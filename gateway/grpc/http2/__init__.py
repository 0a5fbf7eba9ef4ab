"""The server's side of HTTP/2 (RFC 9113), as much as gRPC needs. It has no sockets, tasks or clock."""
