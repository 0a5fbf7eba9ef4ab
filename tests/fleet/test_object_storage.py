"""Repositories in a real S3 server."""

import contextlib
import hashlib
import http.server
import os
import sys
import threading
from urllib.parse import unquote

import pytest

from inferfleet.runtime.process import StartError
from inferfleet.runtime.storage.copies import Copies
from inferfleet.runtime.storage.opening import open_stores
from inferfleet.runtime.storage.stores import StoreError
from inferfleet.scheduler.repository.reading import Repositories
from support.minio import BUCKET, CREDENTIALS, Minio
from support.releases import CONFIG, Releases, traffic
from support.waiting import until, wait_until

FETCHED = "fetched a model's files"
LIMITED = 'instance_group { rate_limiter { resources { name: "R" count: 1 } } }'
METADATA_URLS = ("AWS_METADATA_ENDPOINT", "AZURE_MSI_ENDPOINT", "IDENTITY_ENDPOINT")
METADATA_HOSTS = ("GCE_METADATA_HOST", "GCE_METADATA_IP")


@pytest.fixture(scope="module")
def minio(shared_cluster):
    return Minio(shared_cluster)


@pytest.fixture(autouse=True)
def only_the_tests_credentials(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "AZURE_", "INFERFLEET_CLOUD")):
            monkeypatch.delenv(name)
    files = {"AWS_CONFIG_FILE": tmp_path / "aws-config", "AWS_SHARED_CREDENTIALS_FILE": tmp_path / "aws-credentials"}
    for name, value in (CREDENTIALS | files).items():
        monkeypatch.setenv(name, str(value))


async def test_a_fleet_polls_a_bucket_fetches_only_changes_and_outlasts_the_store(cluster, minio):
    def role(name, *flags):
        places = ("--model-repository", minio.url("fleet/repo"), "--repository-cache", cluster.folder / f"{name}-host")
        return cluster.role(name, *places, *flags)

    model, weights = Releases(cluster, "remote"), os.urandom(9 << 20)
    reads = "assert len((pathlib.Path(args['model_repository']) / 'shared/w 1%.bin').read_bytes()) == 9 << 20"
    minio.put("fleet/repo/remote/config.pbtxt", CONFIG), minio.put("fleet/repo/remote/shared/w 1%.bin", weights)
    minio.put("fleet/repo/remote/1/model.py", model.source(10, reads))
    minio.put("fleet/repo/remote-2/config.pbtxt", "nonsense")
    cluster.nats(), cluster.gateway()
    scheduler = role("scheduler", "--metrics-port", 0, "--model-control-mode", "poll", "--repository-poll-secs", 0.2)
    worker = role("worker")
    await until(lambda: model.release, 90)
    assert cluster.index()[1]["reason"].startswith(minio.url("fleet/repo/remote-2/config.pbtxt:1"))

    async with traffic(model) as load:
        minio.put("fleet/repo/remote/2/model.py", "def (")
        await until(lambda: "SyntaxError" in model.entries.get("2", ("", ""))[1], 90)
        minio.put("fleet/repo/remote/2/model.py", model.source(20, reads))
        await load.reaches(20)
    assert [event["bytes"] > len(weights) for event in worker.events(FETCHED)] == [True, False, False]
    assert all(event["bytes"] < len(weights) for event in scheduler.events(FETCHED))
    await until(lambda: len(list((cluster.folder / "worker-host").glob("*/*"))) == 1)

    minio.process.kill()
    await until(lambda: "cannot read a repository" in scheduler.log)
    worker.stop(), worker.start()
    await until(lambda: model.release == 20, 90)
    newcomer = role("worker")
    await until(lambda: "cannot fetch the model's files yet" in newcomer.log, 90)
    minio.process.start(), minio.wait()
    await until(lambda: newcomer.events("instance is ready"), 90)
    minio.bucket.delete([entry["path"] for entry in minio.bucket.list("fleet/repo/remote").collect()])
    await until(lambda: not model.entries)
    await until(lambda: not list((cluster.folder / "worker-host").glob("*/*")))
    assert scheduler.log.count("cannot read a repository") == 1


@pytest.mark.skipif(sys.platform != "linux", reason="memory is measured only on Linux")
async def test_models_that_take_turns_in_memory_are_fetched_once_and_follow_their_bucket(cluster, minio):
    def publish(model, version, release):
        minio.put(f"turns/{model.name}/{version}/model.py", model.source(release, "self.held = b'x' * (110 << 20)"))

    a, b = Releases(cluster, "a"), Releases(cluster, "b")
    for model in (a, b):
        minio.put(f"turns/{model.name}/config.pbtxt", CONFIG + LIMITED), publish(model, 1, 10)
    cluster.nats(), cluster.gateway()
    places = ("--model-repository", minio.url("turns"), "--repository-cache", cluster.folder / "host")
    cluster.role("scheduler", *places, "--metrics-port", 0, "--model-control-mode=poll", "--repository-poll-secs=0.2")
    worker = cluster.role("worker", *places, "--memory-budget=200MiB", "--rate-limit=execution_count")
    await until(cluster.is_ready, 90)
    answers = [model.answer() for model in (a, b, a, b)]
    assert {answer[0] for answer in answers} == {10} and len({answer[2] for answer in answers}) == 4
    assert len(worker.events(FETCHED)) == 2

    async with traffic(b) as load:
        publish(a, 2, 20), publish(b, 2, 30)
        await load.reaches(30)
    await until(lambda: a.release == 20, 90)
    assert [model.answer()[0] for model in (b, a)] == [30, 20]


def test_a_checksum_covers_weights_that_a_scheduler_does_not_copy(minio, tmp_path):
    weights = os.urandom(5 << 20)
    agent = f'name: "checksum" parameters {{ key: "MD5:1/weights" value: "{hashlib.md5(weights).hexdigest()}" }}'
    for name, content in (("intact", weights), ("altered", weights[::-1])):
        minio.put(f"sums/{name}/config.pbtxt", f"{CONFIG} model_repository_agents {{ agents {{ {agent} }} }}")
        minio.put(f"sums/{name}/1/weights", content)
    specs = Repositories([minio.url("sums")], tmp_path, "test", 60, follows_files=True).read_all(threading.Event())
    assert not specs["intact"].error and "Mismatched MD5 hash for file 1/weights" in specs["altered"].error
    assert specs["altered"].error.startswith(minio.url("sums/altered/config.pbtxt"))


def test_every_form_of_url_and_a_credentials_file_reach_the_bucket(minio, monkeypatch, tmp_path):
    minio.put("forms/m/1/model.py", "x")
    urls = [minio.url("forms"), minio.url("/forms/"), f"s3://{minio.endpoint}/{BUCKET}/forms"]
    assert [open_stores([url])[0].folders() for url in urls] == [["m"]] * 3
    assert "forms" in open_stores([f"s3://127.0.0.1:{minio.port}/{BUCKET}"])[0].folders()
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio.endpoint)
    lines = [f"{name.lower()} = {value}\r\n" for name, value in CREDENTIALS.items()]
    (tmp_path / "aws-credentials").write_text("[default]\r\n" + "".join(lines), "utf-8-sig")
    for name in CREDENTIALS:
        monkeypatch.delenv(name)
    assert set(open_stores([f"s3://{BUCKET}/forms"])[0].files("m")) == {"1/", "1/model.py"}


@pytest.mark.parametrize(
    ("bucket", "changes", "reason"),
    [
        ("absent", {}, "NoSuchBucket"),
        (BUCKET, {"AWS_SECRET_ACCESS_KEY": "mistaken"}, "SignatureDoesNotMatch"),
        (BUCKET, dict.fromkeys(CREDENTIALS), "AccessDenied.*unsigned"),
    ],
)
def test_a_refusal_says_why(minio, monkeypatch, bucket, changes, reason):
    # Should the library ever look for a metadata service, it finds this test's own server.
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", minio.endpoint)
    for name, value in changes.items():
        monkeypatch.setenv(name, value) if value else monkeypatch.delenv(name)
    with pytest.raises(StoreError, match=reason) as caught:
        open_stores([f"s3://127.0.0.1:{minio.port}/{bucket}/x"])[0].folders()
    assert caught.value.is_refusal and "mistaken" not in str(caught.value)


def test_a_scheduler_that_is_refused_does_not_start(cluster, minio):
    cluster.nats()
    places = ("--model-repository", f"s3://127.0.0.1:{minio.port}/absent", "--repository-cache", cluster.folder / "c")
    scheduler = cluster.role("scheduler", "--metrics-port", 0, *places)
    wait_until(lambda: scheduler.popen.poll(), 60)
    assert "--model-repository: cannot read" in scheduler.log and "Traceback" not in scheduler.log


def test_an_object_that_changes_during_a_copy_leaves_no_copy(minio, tmp_path):
    minio.put("race/m/1/a", "old"), minio.put("race/m/1/b", "old")
    [store] = open_stores([minio.url("race")])
    files = store.files("m")
    minio.put("race/m/1/b", "new")
    with pytest.raises(StoreError, match="changed while"):
        Copies(tmp_path / "cache", "w").open().make("key", store, "m", files, threading.Event())
    assert not list((tmp_path / "cache").glob("*/*"))


@contextlib.contextmanager
def imitation(objects):
    """Lists whatever keys it is given, as Google's and Azure's stores do. Yields its URL and the requests it got."""
    requests, date = [], "Mon, 01 Jan 2024 00:00:00 GMT"

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append((self.path, self.headers["Authorization"]))
            path, _, query = self.path.partition("?")
            if "comp=list" in query:
                entry = f"<Blob><Name>%s</Name><Properties><Last-Modified>{date}</Last-Modified><Etag>tag</Etag>"
                entry += "<Content-Length>%d</Content-Length><Content-Type>a/b</Content-Type></Properties></Blob>"
                frame = "<EnumerationResults><Blobs>%s</Blobs></EnumerationResults>"
            else:
                entry = "<Contents><Key>%s</Key><LastModified>2024-01-01T00:00:00Z</LastModified>"
                entry += '<ETag>"tag"</ETag><Size>%d</Size></Contents>'
                frame = "<ListBucketResult>%s</ListBucketResult>"
            listing = frame % "".join(entry % (key, len(text)) for key, text in objects.items())
            body = (listing if query else objects[unquote(path).removeprefix("/b/")]).encode()
            self.send_response(200)
            for header in (("Content-Length", len(body)), ("ETag", '"tag"'), ("Last-Modified", date)):
                self.send_header(*header)
            self.end_headers(), self.wfile.write(body)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


@pytest.mark.parametrize("url", ["gs://b/repo", "as://account/b/repo"])
def test_the_other_stores_are_read_unsigned_and_a_key_that_climbs_fails_its_model(url, monkeypatch, tmp_path):
    objects = {"repo/m/": "", "repo/m/1/": "", "repo/m/1/model.py": "code", "repo/m/2/": ""}
    with imitation(objects) as (endpoint, requests):
        monkeypatch.setenv("HOME", str(tmp_path))
        # Any search for a metadata service stays on this test's own server.
        for name in ("GOOGLE_BASE_URL", "AZURE_STORAGE_ENDPOINT", *METADATA_URLS):
            monkeypatch.setenv(name, endpoint)
        for name in METADATA_HOSTS:
            monkeypatch.setenv(name, endpoint.removeprefix("http://"))
        [store] = open_stores([url])
        copy = Copies(tmp_path / "cache", "w").open().make("key", store, "m", store.files("m"), threading.Event())
        assert (copy / "1/model.py").read_text() == "code" and (copy / "2").is_dir()
        objects["repo/m/../../../out"] = "x"
        with pytest.raises(StoreError, match=r"\.\./out") as caught:
            store.files("m")
        assert caught.value.is_refusal
    assert all(path.startswith("/b") and signature is None for path, signature in requests)


@pytest.mark.parametrize(
    ("url", "variables"),
    [
        ("s3://b/repo", {"AWS_ACCESS_KEY_ID": "user\n", "AWS_SECRET_ACCESS_KEY": "hush"}),
        ("s3://b/repo", {"AWS_SESSION_TOKEN": "hush\n"}),
        ("s3://b/repo", {"AWS_ENDPOINT_URL": "127.0.0.1:{port}"}),
        ("s3://b/repo", {"AWS_ENDPOINT_URL": "http://me:hush@127.0.0.1:{port}"}),
        ("gs://b/repo", {"GOOGLE_APPLICATION_CREDENTIALS": '{"private_key": "hush"}'}),
        ("gs://b/repo", {"GOOGLE_SERVICE_ACCOUNT": '{"private_key": "hush"}'}),
        ("gs://b/repo", {"GOOGLE_SERVICE_ACCOUNT_KEY": '"hush"'}),
        ("as://account/b/repo", {"AZURE_STORAGE_KEY": "hush!"}),
        ("as://account/b/repo", {"AZURE_STORAGE_SAS_TOKEN": "sv=1&sig=hush"}),
    ],
)
def test_a_mistake_in_a_variable_is_an_error_that_repeats_no_secret(url, variables, minio, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    # Whatever the library looks for, it finds this test's own server.
    for name in ("AWS_ENDPOINT_URL", "GOOGLE_BASE_URL", "AZURE_STORAGE_ENDPOINT", *METADATA_URLS):
        monkeypatch.setenv(name, minio.endpoint)
    for name in METADATA_HOSTS:
        monkeypatch.setenv(name, minio.endpoint.removeprefix("http://"))
    for name, value in variables.items():
        monkeypatch.setenv(name, value.replace("{port}", str(minio.port)))
    with pytest.raises((StartError, StoreError)) as caught:
        open_stores([url])[0].folders()
    assert "hush" not in str(caught.value) and getattr(caught.value, "is_refusal", True)


def test_labels_too_large_for_a_scheduler_to_fetch_are_an_error_and_not_empty(minio, tmp_path):
    config = 'backend: "python" output { name: "y" data_type: TYPE_FP32 dims: 1 label_filename: "labels.txt" }'
    for key, text in {"config.pbtxt": config, "labels.txt": "cat\n" * (2 << 20), "1/model.py": "x"}.items():
        minio.put(f"labels/m/{key}", text)
    specs = Repositories([minio.url("labels")], tmp_path, "", 60, follows_files=False).read_all(threading.Event())
    assert "labels are over the limit" in specs["m"].error
