import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from inferfleet.cli.up import brokers
from inferfleet.cli.up.brokers import Program, find_broker
from inferfleet.runtime.process import StartError

ANY_SYSTEM_LINE = (
    "a release from https://github.com/nats-io/nats-server/releases on your PATH, and your system's Redis package"
)


@pytest.fixture
def bare(tmp_path, monkeypatch):
    """A machine with no broker in sight and an empty cache."""
    for folder in ("bin", "sbin"):
        (tmp_path / folder).mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(brokers, "_SBIN", (str(tmp_path / "sbin"),))
    return tmp_path


def write_program(path, script=""):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return str(path)


def pretend_system(monkeypatch, **release):
    monkeypatch.setattr(platform, "freedesktop_os_release", lambda: release)


def test_a_broker_on_path_comes_before_one_in_sbin(bare):
    in_sbin = write_program(bare / "sbin/nats-server")
    assert find_broker("nats-server") == Program(in_sbin, {})
    on_path = write_program(bare / "bin/nats-server")
    assert find_broker("nats-server") == Program(on_path, {})
    assert not (bare / "cache").exists()


@pytest.mark.parametrize(
    ("release", "line"),
    [
        ({"ID": "fedora"}, "sudo dnf install nats-server redis"),
        ({"ID": "manjaro", "ID_LIKE": "arch"}, "sudo pacman -S nats-server redis"),
        ({"ID": "alpine"}, "sudo apk add nats-server redis"),
        ({"ID": "rocky", "ID_LIKE": "rhel centos fedora"}, ANY_SYSTEM_LINE),
        ({"ID": "gentoo"}, ANY_SYSTEM_LINE),
    ],
)
def test_other_systems_get_one_install_line(bare, monkeypatch, release, line):
    pretend_system(monkeypatch, **release)
    with pytest.raises(StartError) as raised:
        find_broker("nats-server")
    assert str(raised.value) == f"nats-server is not installed. Install the brokers with: {line}"


def test_macos_gets_the_homebrew_line(bare, monkeypatch):
    def no_such_file():
        raise FileNotFoundError

    monkeypatch.setattr(platform, "freedesktop_os_release", no_such_file)
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(StartError, match=r"brew install nats-server redis$"):
        find_broker("redis-server")


def test_a_failed_download_names_its_cause_and_leaves_nothing_half_made(bare, monkeypatch):
    pretend_system(monkeypatch, ID="ubuntu", ID_LIKE="debian", VERSION_ID="22.04")
    write_program(bare / "bin/apt-get", "echo 'E: Unable to locate package nats-server' >&2; exit 100")
    with pytest.raises(StartError) as raised:
        find_broker("nats-server")
    message = str(raised.value)
    assert "\n" not in message
    assert "Unable to locate package" in message and "sudo apt-get install" in message and ANY_SYSTEM_LINE in message
    assert [path.name for path in bare.glob("cache/inferfleet/brokers/*/*")] == ["lock"]


@pytest.mark.skipif(not shutil.which("apt-get"), reason="only Debian and Ubuntu unpack brokers")
@pytest.mark.parametrize("name", ["nats-server", "redis-server"])
def test_the_distributions_package_is_unpacked_once_and_runs(bare, capsys, name):
    # Two at once, as when two fleets start side by side.
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(find_broker, [name, name])
    assert first == second == find_broker(name)
    assert capsys.readouterr().err.count("unpacking") == 1
    assert first.path.startswith(str(bare / "cache"))
    version = subprocess.check_output([first.path, "--version"], env={**os.environ, **first.environment}, text=True)
    assert name.removesuffix("-server") in version.lower()
