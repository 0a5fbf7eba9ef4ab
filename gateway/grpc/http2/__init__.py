"""The server's side of HTTP/2 (RFC 9113), as much as gRPC needs. It has no sockets, tasks or clock.

It is our own because the whole fleet has about 100 µs of CPU for a small request, and on two busy x86 cores a bare echo
took 340 to 410 µs in grpc.aio 1.86, 350 to 390 in grpclib 0.4.9, 210 to 330 in h2 4.4 alone, and 11 here. grpcio also
costs a gateway 18 MB, and holds a large message nearly five times.
"""
