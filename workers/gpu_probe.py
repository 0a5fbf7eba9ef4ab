"""A program that prints, as JSON, the GPUs that CUDA's driver shows it. It needs only the standard library."""

import ctypes
import json
import signal
import sys
import uuid
from typing import Any

_NO_DEVICE = 100


def _list_gpus(cuda: ctypes.CDLL) -> list[tuple[str, str]]:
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

    if (status := cuda.cuInit(0)) == _NO_DEVICE:
        return []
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
    return gpus


if __name__ == "__main__":
    # So that it ends even if its worker is killed while the driver hangs.
    signal.alarm(int(sys.argv[2]))
    print(json.dumps(_list_gpus(ctypes.CDLL(sys.argv[1]))))
