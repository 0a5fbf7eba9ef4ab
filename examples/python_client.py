"""Calls add_one with the Python client: python examples/python_client.py [NATS_URL]"""

import sys

import numpy as np

from inferfleet.client import Client

with Client(sys.argv[1] if len(sys.argv) > 1 else "nats://127.0.0.1:4222") as client:
    result = client.infer("add_one", {"x": np.array([[1, 2, 3]], dtype=np.float32)})
    print(f"y = {result['y'].tolist()}, from {result.instance} in a batch of {result.batch_size}")
