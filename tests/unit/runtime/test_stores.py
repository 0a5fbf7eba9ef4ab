"""Listings, copies and the way to a bucket. Nothing here opens a connection."""

import pwd
import sys
import threading

import pytest

from inferfleet.runtime.process import StartError
from inferfleet.runtime.storage.bucket_access import access_to
from inferfleet.runtime.storage.copies import Copies
from inferfleet.runtime.storage.opening import open_stores
from inferfleet.runtime.storage.stores import Folder
from inferfleet.scheduler.repository.reading import Repositories
from inferfleet.schemas.errors import LoadError
from inferfleet.schemas.fleet.listing import File
from support.models import write_model

GO_ON = threading.Event()


@pytest.fixture
def access(tmp_path):
    return lambda url, **variables: access_to(url, {"HOME": str(tmp_path), **variables})


@pytest.mark.parametrize(
    ("url", "bucket", "prefix", "place"),
    [
        ("s3://my.bucket", "my.bucket", "", None),
        ("s3://b/a//c:1/", "b", "a/c:1", None),
        ("s3://store:9000/b/a", "b", "a", "http://store:9000"),
        ("s3://[::1]:9000/b", "b", "", "http://[::1]:9000"),
        ("s3://https://store:443/b/a", "b", "a", "https://store:443"),
        ("s3://https://store/b/a", "b", "a", "https://store"),
        ("gs://b/a", "b", "a", None),
        ("as://account/b/a", "b", "a", "account"),
    ],
)
def test_tritons_urls_are_understood(access, url, bucket, prefix, place):
    found = access(url)
    assert (found.bucket, found.prefix) == (bucket, prefix)
    assert found.options.get("endpoint", found.options.get("account_name")) == place
    assert found.allows_http == str(place).startswith("http:")


@pytest.mark.parametrize(
    "url",
    [
        *("ftp://b", "s3://", "s3://store:9000", "s3://b/../c", "as://a", "s3://me:secret@s:1/b"),
        *("as://a/b?sig=secret", "as://a/b/c?sig=secret", "https://a/b?sig=secret"),
    ],
)
def test_other_urls_are_refused(access, url):
    with pytest.raises(LoadError, match=r"s3://|as://") as caught:
        access(url)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("url", "variables", "is_unsigned"),
    [
        *[(url, "", True) for url in ("s3://b", "gs://b", "as://a/b")],
        *[(url, "INFERFLEET_CLOUD_METADATA", False) for url in ("s3://b", "gs://b", "as://a/b")],
        ("s3://b", "AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY", False),
        ("gs://b", "GOOGLE_APPLICATION_CREDENTIALS", False),
        ("as://a/b", "AZURE_STORAGE_KEY", False),
        # With half of a pair, the library would fall back on the metadata address.
        ("s3://b", "AWS_WEB_IDENTITY_TOKEN_FILE", True),
        ("s3://b", "AWS_CONTAINER_CREDENTIALS_FULL_URI", True),
        ("as://a/b", "AZURE_CLIENT_ID", True),
    ],
)
def test_requests_are_unsigned_unless_a_variable_says_how_to_sign(access, url, variables, is_unsigned):
    values = {name: __file__ if name.startswith("GOOGLE") else "1" for name in variables.split()}
    assert access(url, **values).is_unsigned == is_unsigned


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    monkeypatch.delitem(sys.modules, "inferfleet.runtime.storage.buckets", raising=False)
    with pytest.raises(StartError, match=r"object storage needs obstore.*inferfleet\[s3\]"):
        open_stores(["s3://127.0.0.1:1/b"])


@pytest.mark.parametrize(
    "paths", [["../out"], ["/out"], ["1//x"], ["1/./x"], ["a\0"], ["a", "a/b"], ["a/b", "a"], ["x" * 300]]
)
def test_a_key_that_is_no_plain_path_fails_its_model_and_writes_nothing(tmp_path, paths):
    with pytest.raises(LoadError):
        Copies(tmp_path, "w").open().make("key", Folder(tmp_path), "m", dict.fromkeys(paths, File(0, "")), GO_ON)
    assert {path.stem for path in tmp_path.rglob("*")} == {"w-0"}


def test_copies_share_what_has_not_changed_and_a_damaged_one_is_made_again(tmp_path):
    folder = write_model(tmp_path / "repo", "m", "", {"a": "1", "b": "2"})
    (folder / "1" / "loop").symlink_to(folder), (folder / "1" / "nowhere").symlink_to("gone")
    store, copies = Folder(tmp_path / "repo"), Copies(tmp_path / "cache", "w").open()
    first = copies.make("first", store, "m", store.files("m"), GO_ON)
    (folder / "1" / "b").write_text("33")
    second = copies.make("second", store, "m", store.files("m"), GO_ON)
    assert (first / "1/a").samefile(second / "1/a")
    assert [(copy / "1/b").read_text() for copy in (first, second)] == ["2", "33"]
    (second / "1/b").write_text("")
    assert (copies.make("second", store, "m", store.files("m"), GO_ON) / "1/b").read_text() == "33"
    assert Copies(tmp_path / "cache", "w").open().find("first", "m") is None


def test_a_poll_acts_only_on_what_two_looks_agree_on_and_keeps_an_unreadable_repository(tmp_path):
    root = tmp_path / "repo"
    folder = write_model(root, "m", "", {"model.py": ""})
    repositories = Repositories([str(root), f"{root}/"], None, "", 60, follows_files=True)
    first = repositories.read_all(GO_ON)
    (folder / "2").mkdir()
    for size in range(3):
        (folder / "2" / "model.py").write_text("#" * size)
        assert repositories.poll(GO_ON) == first
    second = repositories.poll(GO_ON)
    assert second["m"].versions == [2]
    root.rename(tmp_path / "unmounted")
    assert [repositories.poll(GO_ON) for _ in range(3)] == [second] * 3
    root.mkdir()
    assert [repositories.poll(GO_ON) for _ in range(3)] == [second, {}, {}]


def test_a_folder_of_the_cache_that_someone_else_made_is_left_alone(tmp_path):
    write_model(tmp_path / "repo", "m", "", {"a": "1"})
    (theirs := tmp_path / "cache/w-0/thesis").mkdir(parents=True)
    store, copies = Folder(tmp_path / "repo"), Copies(tmp_path / "cache", "w").open()
    copy = copies.make("key", store, "m", store.files("m"), GO_ON)
    copies.keep_only([])
    assert theirs.exists() and not copy.exists()


def test_a_cache_that_would_be_read_as_a_model_is_refused(tmp_path):
    for cache in (tmp_path, tmp_path / "cache", tmp_path / "m/1/cache"):
        with pytest.raises(StartError, match=r"--repository-cache: .* is inside the repository"):
            Repositories([str(tmp_path)], cache, "", 60, follows_files=True)
    assert Repositories([str(tmp_path)], tmp_path / ".cache", "", 60, follows_files=True).read_all(GO_ON) == {}


def test_only_a_copy_needs_a_home_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("HOME", raising=False), monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    assert Repositories([str(tmp_path)], None, "", 60, follows_files=True).read_all(GO_ON) == {}
    assert access_to("s3://b", {}).is_unsigned and access_to("gs://b", {}).is_unsigned
    with pytest.raises(StartError, match=r"--repository-cache: .*no home folder"):
        Copies(None, "w").open()
    assert not list(tmp_path.iterdir())
