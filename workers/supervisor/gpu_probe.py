"""A program that prints, as JSON, the CUDA version and the GPUs of the driver. It needs only the standard library."""

import ctypes
import json
import signal
import sys
import uuid
from typing import Any

_NO_DEVICE = 100


def _describe(cuda: ctypes.CDLL) -> dict[str, Any]:
    def call(function: str, *arguments: Any) -> None:
        check(function, getattr(cuda, function)(*arguments))

    def check(function: str, status: int) -> None:
        if status:
            name = ctypes.c_char_p()
            cuda.cuGetErrorName(status, ctypes.byref(name))
            sys.exit(f"{function} failed with {name.value.decode() if name.value else status}")

    def uuid_by(function: str, device: ctypes.c_int) -> uuid.UUID:
        call(function, raw := ctypes.create_string_buffer(16), device)
        return uuid.UUID(bytes=raw.raw)

    call("cuDriverGetVersion", ctypes.byref(version := ctypes.c_int()))
    if (status := cuda.cuInit(0)) == _NO_DEVICE:
        return {"cuda": version.value, "gpus": []}
    check("cuInit", status)
    count, device, gpus = ctypes.c_int(), ctypes.c_int(), []
    call("cuDeviceGetCount", ctypes.byref(count))
    for index in range(count.value):
        call("cuDeviceGet", ctypes.byref(device), index)
        call("cuDeviceGetName", name := ctypes.create_string_buffer(256), len(name), device)
        # For a MIG slice, the first call names the whole card and the second the slice.
        card = uuid_by("cuDeviceGetUuid", device)
        own = uuid_by("cuDeviceGetUuid_v2", device) if hasattr(cuda, "cuDeviceGetUuid_v2") else card
        gpus.append((f"{'GPU' if own == card else 'MIG'}-{own}", name.value.decode(errors="replace")))
    return {"cuda": version.value, "gpus": gpus}


if __name__ == "__main__":
    # So that it ends even if its worker is killed while the driver hangs.
    signal.alarm(int(sys.argv[2]))
    print(json.dumps(_describe(ctypes.CDLL(sys.argv[1]))))
