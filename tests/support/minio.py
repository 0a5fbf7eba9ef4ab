"""A real S3 server on loopback: conda-forge's MinIO, installed into the user's cache on first use."""

import fcntl
import os
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from obstore.store import S3Store

from support.ports import free_port
from support.waiting import wait_until

CREDENTIALS = {"AWS_ACCESS_KEY_ID": "test-user", "AWS_SECRET_ACCESS_KEY": "test-password"}
BUCKET = "models"


def find_minio():
    if path := shutil.which("minio"):
        return path
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "inferfleet", "minio", platform.machine())
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (cache / "minio").exists():
            installer = shutil.which("micromamba") or shutil.which("conda")
            if not installer:
                pytest.skip("needs minio on the PATH, or micromamba or conda to install it")
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                options = ["-q", "-y", "-p", f"{scratch}/env", "--override-channels", "-c", "conda-forge"]
                subprocess.run([installer, "create", *options, "minio-server"], check=True)
                Path(shutil.copy(f"{scratch}/env/bin/minio", scratch)).rename(cache / "minio")
    return cache / "minio"


class Minio:
    def __init__(self, cluster):
        self.port, data = free_port(), cluster.folder / "minio"
        (data / BUCKET).mkdir(parents=True)
        user, password = CREDENTIALS.values()
        environment = {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": password, "HOME": str(cluster.folder)}
        environment |= dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off")
        command = [find_minio(), "server", "--quiet", "--address", f"127.0.0.1:{self.port}", data]
        self.process, self._cluster = cluster.run(command, environment, self.port), cluster
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.bucket = S3Store(
            BUCKET,
            endpoint=self.endpoint,
            access_key_id=user,
            secret_access_key=password,
            client_options={"allow_http": True},
        )
        self.wait()

    def wait(self):
        wait_until(lambda: self._cluster.request("GET", "/minio/health/cluster", port=self.port).status == 200, 90)

    def url(self, prefix):
        return f"s3://127.0.0.1:{self.port}/{BUCKET}/{prefix}"

    def put(self, key, content):
        self.bucket.put(key, content.encode() if isinstance(content, str) else content)
