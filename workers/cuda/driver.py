"""One GPU, through CUDA's driver API. The frameworks use its primary context too, so pointers carry over."""

from typing import Any

from ...schemas.errors import LoadError, missing_extra

try:
    from cuda.bindings import driver as _driver  # pyright: ignore[reportAttributeAccessIssue]
except ImportError:
    raise missing_extra("cuda-bindings", "cuda") from None

cuda: Any = _driver


class CudaError(RuntimeError):
    pass


def checked(returned: tuple[Any, ...]) -> Any:
    """Each call of the bindings returns its status first."""
    status, *values = returned
    if status == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("CUDA is out of memory")
    if status != cuda.CUresult.CUDA_SUCCESS:
        raise CudaError(status.name)
    return values[0] if len(values) == 1 else values


class CudaStream:
    """Work on one stream runs in order, and beside that of the others."""

    def __init__(self) -> None:
        self.handle = int(checked(cuda.cuStreamCreate(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING.value)))

    def mark(self) -> "Event":
        return Event(self)

    def follow(self, event: "Event") -> None:
        """Later work on this stream waits for the event. The caller does not."""
        checked(cuda.cuStreamWaitEvent(self.handle, event.handle, 0))

    def wait(self) -> None:
        self.mark().wait()


class Event:
    """The point that a stream's queued work has reached."""

    handle: Any = None

    def __init__(self, stream: CudaStream) -> None:
        # A waiting thread sleeps, since the gateway and the broker may need its core.
        flags = cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING.value | cuda.CUevent_flags.CU_EVENT_BLOCKING_SYNC.value
        self.handle = checked(cuda.cuEventCreate(flags))
        checked(cuda.cuEventRecord(self.handle, stream.handle))

    def wait(self) -> None:
        checked(cuda.cuEventSynchronize(self.handle))

    def __del__(self) -> None:
        if self.handle is not None and cuda is not None:
            cuda.cuEventDestroy(self.handle)


class Gpu:
    def __init__(self, index: int) -> None:
        """`index` counts within CUDA_VISIBLE_DEVICES."""
        self.index = index
        try:
            checked(cuda.cuInit(0))
            device = checked(cuda.cuDeviceGet(index))
            self._context = checked(cuda.cuDevicePrimaryCtxRetain(device))
        except (RuntimeError, MemoryError) as error:
            raise LoadError(f"cannot use GPU {index}: {error}") from None
        self.enter()
        self.name: str = checked(cuda.cuDeviceGetName(256, device)).partition(b"\0")[0].decode()
        attributes = cuda.CUdevice_attribute
        major = checked(cuda.cuDeviceGetAttribute(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device))
        minor = checked(cuda.cuDeviceGetAttribute(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device))
        self.compute_capability = f"{major}.{minor}"
        self.uploads, self.compute, self.downloads = CudaStream(), CudaStream(), CudaStream()

    def enter(self) -> None:
        """Each thread must, before it calls CUDA."""
        checked(cuda.cuCtxSetCurrent(self._context))

    def allocate_pinned(self, size: int) -> int:
        return int(checked(cuda.cuMemHostAlloc(size, 0)))

    def free_pinned(self, address: int) -> None:
        checked(cuda.cuMemFreeHost(address))

    def allocate(self, size: int) -> int:
        return int(checked(cuda.cuMemAlloc(size)))

    def free(self, address: int) -> None:
        checked(cuda.cuMemFree(address))

    def upload(self, device_address: int, host_address: int, size: int) -> None:
        checked(cuda.cuMemcpyHtoDAsync(device_address, host_address, size, self.uploads.handle))

    def download(self, host_address: int, device_address: int, size: int) -> None:
        checked(cuda.cuMemcpyDtoHAsync(host_address, device_address, size, self.downloads.handle))
