import fcntl
import os

import numpy as np
import pytest

from inferfleet.runtime.queue.shared_files import SharedFileReader, SharedFiles
from support.waiting import until

FIRST, SECOND = "a" * 32, "b" * 32


@pytest.fixture
def read():
    reader = SharedFileReader()
    return lambda file, ticket_id, size: reader.read(os.getpid(), file.descriptor, ticket_id, size)


def open_files():
    paths = [os.path.realpath(entry) for entry in os.scandir("/proc/self/fd")]
    return sum("inferfleet-tensors" in path for path in paths)


@pytest.mark.parametrize("size", [200_000, (1 << 18) - 4096, 17 << 20])
async def test_only_a_tickets_own_id_and_size_open_its_bytes(read, size):
    files, before = SharedFiles(), open_files()
    for _ in ("fresh", "used again"):
        data = os.urandom(size)
        file = files.write(FIRST, size, [data[:7], b"", memoryview(data)[7:]])
        assert read(file, FIRST, size) == data and file.read(5, 10) == data[5:15]
        for ticket in ((SECOND, size), (FIRST, size - 1), (FIRST, 1)):
            assert read(file, *ticket) is None
        assert SharedFileReader().read(os.getpid(), 1, FIRST, size) is None
        files.release(file)
        assert read(file, FIRST, size) is None
    await until(lambda: open_files() <= before)


@pytest.mark.parametrize("keep", [lambda view: view, lambda view: np.ndarray(10, np.uint8, view), np.asarray])
async def test_a_file_is_not_used_again_while_a_reader_keeps_any_of_it(read, keep):
    files = SharedFiles()
    first = files.write(FIRST, 1000, [b"1" * 1000])
    kept = keep(read(first, FIRST, 1000)[10:20])
    # A request can be delivered twice.
    assert read(first, FIRST, 1000) == b"1" * 1000
    files.release(first)
    second = files.write(SECOND, 1000, [b"2" * 1000])
    assert second is not first and bytes(kept) == b"1" * 10
    del kept
    assert files.write(SECOND, 1000, [b"3" * 1000]) is first
    for file in (first, second):
        files.release(file)
    files.close()


async def test_a_file_that_changes_hands_as_it_is_opened_shows_nothing_of_one_caller_to_another(read, monkeypatch):
    files, flock = SharedFiles(), fcntl.flock
    file = files.write(FIRST, 1000, [b"1" * 1000])

    def lock_too_late(*arguments):
        monkeypatch.undo()
        files.release(file)
        assert files.write(SECOND, 990, [b"2" * 990]) is file
        flock(*arguments)

    monkeypatch.setattr(fcntl, "flock", lock_too_late)
    assert read(file, FIRST, 1000) is None
    assert read(file, SECOND, 1000) is None
    assert read(file, SECOND, 990) == b"2" * 990
    files.release(file)
    files.close()


async def test_a_reader_follows_a_descriptor_to_another_file_and_to_a_longer_ticket(read):
    files, descriptors = SharedFiles(), set()
    for size in (5000, 9000, 5000, 300_000):
        file = files.write(FIRST, size, [data := os.urandom(size)])
        assert read(file, FIRST, size) == data
        files.release(file)
        descriptors.add(file.descriptor)
    files.close()
    file = files.write(SECOND, 5000, [b"2" * 5000])
    assert file.descriptor in descriptors and read(file, SECOND, 5000) == b"2" * 5000
    file.close()


async def test_bytes_in_lent_room_become_a_ticket_where_they_lie(read):
    files = SharedFiles()
    assert files.lend(2, 6) is None
    files.release(spare := files.write(FIRST, 6, [b"before"]))
    assert files.lend(4000, 6) is None
    (room := files.lend(2, 6))[:] = b"{}abcdef"
    mixed = files.write(SECOND, 6, [room[2:5], b"xyz"])
    assert mixed is not spare and read(mixed, SECOND, 6) == b"abcxyz"
    assert files.write(SECOND, 6, [room[2:5], room[5:]]) is spare and read(spare, SECOND, 6) == b"abcdef"
    files.release(spare)
    later = files.lend(0, 6)
    files.give_back(room)
    assert files.lend(0, 6) is None
    files.give_back(later)
    assert files.write(FIRST, 6, [b"after!"]) is spare
    spare.close(), mixed.close()


async def test_spare_files_of_one_size_make_room_for_another():
    files = SharedFiles()
    for file in [files.write(FIRST, 1, [b"1"]) for _ in range(40)]:
        files.release(file)
    files.release(larger := files.write(FIRST, 9000, [bytes(9000)]))
    assert files.write(SECOND, 9000, [bytes(9000)]) is larger
    larger.close(), files.close()
