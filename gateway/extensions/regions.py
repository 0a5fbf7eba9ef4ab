"""System shared memory that callers on this host register with one gateway.

Regions are read and written through their descriptors and never mapped: touching a mapping of a file that its owner
has shrunk would kill the process.
"""

import os
import stat
import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...schemas.errors import Code, InferenceError, invalid, quoted
from ...schemas.wire.tensor import Buffer

_FOLDER = "/dev/shm"
_MOST_REGIONS = 4096
_LONGEST_NAME = 1024
# Linux moves a little under 2 GiB in one call.
_BYTES_AT_ONCE = 1 << 30


@dataclass(eq=False)
class Region:
    name: str
    key: str
    offset: int
    byte_size: int
    descriptor: int


class RegionSlice(NamedTuple):
    """A part of a region. It stays usable after the region is unregistered."""

    region: Region
    # In the file.
    start: int
    size: int

    def read(self) -> bytes:
        end = self.start + self.size
        starts = range(self.start, end, _BYTES_AT_ONCE)
        data = b"".join([os.pread(self.region.descriptor, min(end - at, _BYTES_AT_ONCE), at) for at in starts])
        if len(data) < self.size:
            raise self._shrunk()
        return data

    def write(self, output: str, data: Buffer) -> None:
        if len(data) > self.size:
            raise InferenceError(
                Code.INTERNAL,
                f"shared memory size specified with the request for output '{output}' ({self.size} bytes) "
                f"should be at least {len(data)} bytes to hold the results",
            )
        if os.fstat(self.region.descriptor).st_size < self.start + len(data):
            raise self._shrunk()
        done = 0
        try:
            while done < len(data):
                done += os.pwrite(self.region.descriptor, memoryview(data)[done:], self.start + done)
        except OSError as error:
            message = f"cannot write to shared memory region {quoted(self.region.name)}: {error.strerror}"
            raise InferenceError(Code.INTERNAL, message) from None

    def _shrunk(self) -> InferenceError:
        return invalid(f"shared memory region {quoted(self.region.name)} has shrunk since it was registered")


def _count_of_bytes(name: str, value: Any) -> int:
    if type(value) is not int or value < 0:
        raise invalid(f"'{name}' must be a count of bytes, not {quoted(value)}")
    return value


def not_found(kind: str, name: str) -> InferenceError:
    return InferenceError(Code.NOT_FOUND, f"Unable to find {kind} region: {quoted(name)}")


class Regions:
    """The registered regions. Each tenant has its own names, and sees only its own regions."""

    def __init__(self, are_allowed: bool) -> None:
        self.are_allowed = are_allowed
        self._by_tenant: defaultdict[str, dict[str, Region]] = defaultdict(dict)

    def register(self, tenant: str, name: str, key: Any, offset: Any, byte_size: Any) -> Region:
        self._require_allowed()
        if not 0 < len(name) <= _LONGEST_NAME:
            raise invalid(f"a 'region name' of 1 to {_LONGEST_NAME} characters is necessary to register shared memory")
        filename = key.lstrip("/") if type(key) is str and len(key) <= _LONGEST_NAME else ""
        if filename in ("", ".", "..") or "/" in filename or "\0" in filename:
            raise invalid(
                f"cannot register shared memory region {quoted(name)} - invalid shm key {quoted(key)}: "
                f"a 'key' names one file in {_FOLDER}"
            )
        end = _count_of_bytes("offset", offset) + _count_of_bytes("byte_size", byte_size)
        own = self._by_tenant[tenant]
        if name in own:
            raise InferenceError(Code.ALREADY_EXISTS, f"shared memory region {quoted(name)} already in manager")
        if len(own) >= _MOST_REGIONS:
            raise InferenceError(Code.RESOURCE_EXHAUSTED, f"{_MOST_REGIONS} shared memory regions are registered")
        others = (regions for other, regions in self._by_tenant.items() if other != tenant)
        if any(region.key.lstrip("/") == filename for regions in others for region in regions.values()):
            raise InferenceError(Code.PERMISSION_DENIED, f"another tenant has registered the shm key {quoted(key)}")
        try:
            descriptor = os.open(f"{_FOLDER}/{filename}", os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError as error:
            message = f"Unable to open shared memory region: {quoted(key)}: {error.strerror}"
            raise InferenceError(Code.INTERNAL, message) from None
        found = os.fstat(descriptor)
        if not stat.S_ISREG(found.st_mode) or not byte_size or end > found.st_size:
            os.close(descriptor)
            raise invalid(
                f"failed to register shared memory region {quoted(name)}: invalid args: "
                f"{byte_size} bytes at offset {offset} are no part of a file of {found.st_size} bytes"
            )
        return self.add(descriptor, tenant, name, key, offset, byte_size)

    def add(self, descriptor: int, tenant: str, name: str, key: str, offset: int, byte_size: int) -> Region:
        """Keeps a region that has been checked and opened."""
        region = self._by_tenant[tenant][name] = Region(name, key, offset, byte_size, descriptor)
        # Closed once it is neither registered nor used by a request.
        weakref.finalize(region, os.close, descriptor)
        return region

    def __iter__(self) -> Iterator[tuple[str, Region]]:
        return ((tenant, region) for tenant, own in self._by_tenant.items() for region in own.values())

    def unregister(self, tenant: str, name: str) -> None:
        """Unregisters a region, or all with no name. It never fails, since clients call it before they start."""
        if name:
            self._by_tenant[tenant].pop(name, None)
        else:
            self._by_tenant[tenant].clear()

    def status(self, tenant: str, name: str) -> list[dict[str, Any]]:
        if name and name not in self._by_tenant[tenant]:
            raise not_found("system shared memory", name)
        return [
            {"name": region.name, "key": region.key, "offset": region.offset, "byte_size": region.byte_size}
            for _, region in sorted(self._by_tenant[tenant].items())
            if name in ("", region.name)
        ]

    def span(self, tenant: str, parameters: dict[str, Any]) -> RegionSlice:
        """The slice of a region that a tensor's parameters name."""
        self._require_allowed()
        name = parameters["shared_memory_region"]
        if type(name) is not str:
            raise invalid(f"'shared_memory_region' must be a string, not {quoted(name)}")
        offset = _count_of_bytes("shared_memory_offset", parameters.get("shared_memory_offset", 0))
        size = _count_of_bytes("shared_memory_byte_size", parameters.get("shared_memory_byte_size"))
        if (region := self._by_tenant[tenant].get(name)) is None:
            raise not_found("shared memory", name)
        if offset >= region.byte_size:
            raise invalid(f"Invalid offset for shared memory region: {quoted(name)}")
        if offset + size > region.byte_size:
            raise invalid(f"Invalid offset + byte size for shared memory region: {quoted(name)}")
        return RegionSlice(region, region.offset + offset, size)

    def _require_allowed(self) -> None:
        if not self.are_allowed:
            message = "Client shared memory is disabled. Start the server with '--allow-client-shm=true' to enable."
            raise InferenceError(Code.UNIMPLEMENTED, message)
