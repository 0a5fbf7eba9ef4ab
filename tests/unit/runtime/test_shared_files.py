import fcntl
import os

import pytest

from inferfleet.runtime.queue.shared_files import SharedFiles, read_shared
from support.waiting import until

FIRST, SECOND = "a" * 32, "b" * 32


def read(file, ticket_id, size):
    return read_shared(os.getpid(), file.descriptor, ticket_id, size)


@pytest.mark.parametrize("size", [200_000, (1 << 18) - 128, 17 << 20])
async def test_only_a_tickets_own_id_and_size_open_its_bytes(size):
    files = SharedFiles()
    for _ in ("fresh", "used again"):
        data = os.urandom(size)
        file = files.write(FIRST, size, [data[:7], b"", memoryview(data)[7:]])
        assert read(file, FIRST, size) == data and file.read(5, 10) == data[5:15]
        for ticket in ((SECOND, size), (FIRST, size - 1), (FIRST, 1)):
            assert read(file, *ticket) is None
        assert read_shared(os.getpid(), 1, FIRST, size) is None
        files.release(file)
        assert read(file, FIRST, size) is None
    await until(lambda: "inferfleet-tensors" not in os.path.realpath(f"/proc/self/fd/{file.descriptor}"))


async def test_a_file_is_not_used_again_while_a_reader_keeps_any_of_it():
    files = SharedFiles()
    first = files.write(FIRST, 1000, [b"1" * 1000])
    kept = read(first, FIRST, 1000)[10:20]
    files.release(first)
    second = files.write(SECOND, 1000, [b"2" * 1000])
    assert second is not first and kept == b"1" * 10
    del kept
    assert files.write(SECOND, 1000, [b"3" * 1000]) is first
    for file in (first, second):
        files.release(file)
    files.close()


async def test_a_file_that_changes_hands_as_it_is_opened_shows_nothing_of_one_caller_to_another(monkeypatch):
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
