"""Ports that no other test process is given."""

import random
import socket

# Below the range from which the kernel picks, for clients' connections among others.
_PORTS = range(12_000, 32_000)
_claims = []


def free_port():
    while True:
        port, claim = random.SystemRandom().choice(_PORTS), socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0inferfleet-test-port-{port}")
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            claim.close()
        else:
            _claims.append(claim)
            if len(_claims) > 300:
                _claims.pop(0).close()
            return port
