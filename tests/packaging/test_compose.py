"""docker-compose.yml without an engine: Compose reads the file, and its services run as local processes."""

import graphlib
import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import redis
import tritonclient.grpc
import yaml

from inferfleet.cli.options import DRAIN_SECONDS
from inferfleet.cli.up.brokers import find_broker
from inferfleet.client import Client, InferenceError
from support.callers import body_of, floats_in
from support.ports import free_port
from support.waiting import wait_until

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "Dockerfile").read_text()
# What the image gives to each container.
IMAGE = DOCKERFILE[DOCKERFILE.rindex("\nFROM ") :]
ENTRYPOINT = json.loads(re.findall(r"^ENTRYPOINT (.*)", IMAGE, re.MULTILINE)[0])
IMAGE_ENVIRONMENT = dict(re.findall(r"^ENV (INFERFLEET_\w+)=(.*)", IMAGE, re.MULTILINE))


@pytest.fixture(scope="module")
def read_services():
    for command in (["docker-compose"], ["docker", "compose"]):
        if shutil.which(command[0]) and subprocess.run([*command, "version"], capture_output=True).returncode == 0:
            break
    else:
        pytest.skip("neither docker-compose nor `docker compose` is installed; conda-forge's needs no engine")

    def read(*flags, **variables):
        environment = {n: v for n, v in os.environ.items() if not n.startswith(("INFERFLEET_", "COMPOSE_", "NATS_"))}
        environment["INFERFLEET_GATEWAY_PROCESSES"] = os.environ["INFERFLEET_GATEWAY_PROCESSES"]
        files = ["--file", ROOT / "docker-compose.yml", "--env-file", os.devnull]
        arguments = [*command, *files, *flags, "config", "--format", "json"]
        project = json.loads(subprocess.check_output(arguments, env={**environment, **variables}))
        for config in (config for service in project["services"].values() for config in service.get("configs", ())):
            config["content"] = project["configs"][config["source"]]["content"]
        return project["services"]

    return read


def test_every_service_is_watched_and_published_on_loopback_only(read_services):
    services = read_services("--profile", "gpu", "--profile", "monitoring")
    for service in services.values():
        assert service["init"] and service["healthcheck"]["test"][0] == "CMD"
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))
    for broker in ("nats", "redis"):
        assert services[broker]["image"].startswith(f"{broker}:")
        assert [volume["type"] for volume in services[broker]["volumes"]] == ["volume"]


def test_nats_is_opened_only_with_a_password_for_each_user(read_services):
    flags = ["--file", ROOT / "deploy/nats/compose.yml", "--profile", "gpu"]
    wanted = re.findall(r"password: \$(\w+)", (ROOT / "deploy/nats/permissions.conf").read_text())
    passwords = {variable: variable.lower() for variable in wanted}
    with pytest.raises(subprocess.CalledProcessError):
        read_services(*flags, **passwords | {"NATS_BOB_PASSWORD": ""})
    services = read_services(*flags, **passwords, INFERFLEET_MANAGE_KEYS="key")
    opened = [name for name, one in services.items() for port in one.get("ports", ()) if "host_ip" not in port]
    assert opened == ["nats"] and len(services["nats"]["ports"]) == 1 and services["nats"]["environment"] == passwords
    mounts = {mount["target"]: mount["source"] for mount in services["nats"]["volumes"]}
    (config,) = services["nats"]["configs"]
    included = Path(config["target"]).parent / re.findall(r'include "(.*)"', config["content"])[0]
    assert "/data" in mounts and Path(mounts[str(included.parent)], included.name).exists()
    assert "authorization" not in config["content"]
    roles = {name: service["environment"] for name, service in services.items() if "build" in service}
    assert {variables["INFERFLEET_NATS_PASSWORD"] for variables in roles.values()} == {"nats_fleet_password"}
    assert [name for name, variables in roles.items() if "key" in variables.values()] == ["gateway"]


@pytest.mark.parametrize("variable", ["INFERFLEET_INFER_KEYS", "INFERFLEET_MANAGE_KEYS"])
def test_with_api_keys_the_brokers_start_only_with_a_password(read_services, cluster, variable):
    with pytest.raises(subprocess.CalledProcessError):
        read_services(**{variable: "key"})
    services = read_services(**{variable: "key"}, NATS_FLEET_PASSWORD="s3cret")
    nats, store = (Container(cluster, services[name], {}) for name in ("nats", "redis"))
    for container in (nats, store):
        container.start()
        wait_until(container.is_healthy)
        assert "s3cret" not in str(container.process.command)
    with pytest.raises(redis.AuthenticationError):
        redis.Redis("127.0.0.1", store.port(6379)).ping()
    with pytest.raises(InferenceError, match="UNAUTHENTICATED"), Client(f"nats://127.0.0.1:{nats.port(4222)}"):
        pass
    scheduler = Container(cluster, services["scheduler"], {"nats": [nats], "redis": [store]})
    scheduler.start()
    wait_until(scheduler.is_healthy, 60)


def test_roles_run_without_root_and_have_time_to_drain(read_services):
    assert int(re.findall(r"^USER (.*)", IMAGE, re.MULTILINE)[-1]) > 0
    roles = {name: service for name, service in read_services("--profile", "gpu").items() if "build" in service}
    assert roles.keys() == {"gateway", "scheduler", "worker", "gpu-worker"}
    for role in roles.values():
        assert "user" not in role
        assert int(role["stop_grace_period"].removesuffix("s")) > DRAIN_SECONDS


def test_workers_can_be_scaled_and_only_the_profile_asks_for_a_gpu(read_services):
    assert "gpu-worker" not in read_services()
    services = read_services("--profile", "gpu")
    worker, gpu_worker = services["worker"], services["gpu-worker"]
    assert not {"container_name", "hostname", "ports"} & {*worker, *gpu_worker}
    assert gpu_worker["build"]["args"] == {"EXTRA": "gpu,tensorrt,torch,s3"} and "\nARG EXTRA=cpu,s3\n" in DOCKERFILE
    assert gpu_worker["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert all(gpu_worker[key] == worker[key] for key in ("command", "environment", "volumes", "healthcheck"))


def test_the_monitoring_profile_finds_its_files_and_its_peers_and_calls_no_other_host(read_services):
    services = read_services("--profile", "monitoring")
    assert services.keys() - read_services().keys() == {"prometheus", "grafana"}

    def read(service, path):
        (mount,) = (mount for mount in services[service]["volumes"] if path.startswith(mount["target"]))
        return yaml.safe_load(Path(mount["source"] + path.removeprefix(mount["target"])).read_text())

    def address(service):
        return f"{service}:{services[service]['ports'][0]['target']}"

    (job,) = read("prometheus", services["prometheus"]["command"][0].removeprefix("--config.file="))["scrape_configs"]
    assert job["static_configs"] == [{"targets": [address("scheduler")]}]
    (source,) = read("grafana", "/etc/grafana/provisioning/datasources/prometheus.yml")["datasources"]
    assert source["url"] == f"http://{address('prometheus')}"
    (provider,) = read("grafana", "/etc/grafana/provisioning/dashboards/provider.yml")["providers"]
    variables = services["grafana"]["environment"]
    home = variables["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert home.startswith(provider["options"]["path"]) and read("grafana", home)["title"] == "inferfleet"
    assert [value for name, value in variables.items() if name.startswith("GF_ANALYTICS_")] == ["false"] * 3


def test_variables_choose_the_repository_and_the_ports(read_services, tmp_path):
    ports = {"INFERFLEET_HTTP_PORT": "9000", "INFERFLEET_METRICS_PORT": "9002", "INFERFLEET_NATS_PORT": "9222"}
    services = read_services(INFERFLEET_MODEL_REPOSITORY=str(tmp_path), INFERFLEET_GRPC_PORT="9001", **ports)
    for name in ("scheduler", "worker"):
        bound = [mount for mount in services[name]["volumes"] if mount["type"] == "bind"]
        assert [(mount["source"], mount["read_only"]) for mount in bound] == [(str(tmp_path), True)]
    published = {(name, p["target"]): p["published"] for name, one in services.items() for p in one.get("ports", ())}
    assert published == {
        ("gateway", 8000): "9000",
        ("gateway", 8001): "9001",
        ("scheduler", 8002): "9002",
        ("nats", 4222): "9222",
    }
    assert re.findall(r"^EXPOSE (.*)", IMAGE, re.MULTILINE) == ["8000 8001 8002"]


def test_a_variable_names_models_and_gives_the_images_what_those_need(read_services, cluster):
    (cluster.folder / "app.py").write_text("def one(): return 1\ndef two(): return 2\n")
    services = read_services("--profile", "gpu", INFERFLEET_MODEL="app.py:one\napp.py:two", HF_TOKEN="secret")
    assert services["worker"]["build"]["args"] == services["scheduler"]["build"]["args"] == {"EXTRA": "cpu,s3,hub"}
    assert services["gpu-worker"]["build"]["args"]["EXTRA"].endswith(",hub-gpu")
    holders = {name for name, service in services.items() if "secret" in service.get("environment", {}).values()}
    assert holders == {"scheduler", "worker", "gpu-worker"}
    containers = {}
    for name in ("nats", "redis", "scheduler", "worker", "gateway"):
        containers[name] = [Container(cluster, services[name], containers)]
        containers[name][0].start()
    cluster.http_port = containers["gateway"][0].published_ports[0]
    wait_until(lambda: all(map(cluster.is_ready, ("one", "two", "add_one"))), 60)
    assert cluster.request("POST", "/v2/models/two/predict").json == 2


class Container:
    """A service's own command, environment and health check, with its ports, peers and mounts moved to this host."""

    def __init__(self, cluster, service, peers):
        self._cluster, self._service, self._peers = cluster, service, peers
        self._ports, self._mounts = {}, {}
        for mount in service.get("volumes", ()):
            folder = self._mounts[mount["target"]] = cluster.folder / "mounts" / Path(mount["source"]).name
            if mount["type"] == "bind" and not folder.exists():
                shutil.copytree(mount["source"], folder)
            folder.mkdir(parents=True, exist_ok=True)
        for config in service.get("configs", ()):
            file = self._mounts[config["target"]] = cluster.folder / Path(config["target"]).name
            content = re.sub(r'(?<=")[^" ]+(?=")', lambda value: self._localise(value[0]), config["content"])
            # nats-server 2.9 does not know the setting.
            is_old = "2.9." in subprocess.check_output([find_broker("nats-server").path, "--version"], text=True)
            file.write_text(re.sub(r', sync_interval: "\w+"', "", content) if is_old else content)
        if "build" in service:
            self._command = [*ENTRYPOINT, *service["command"]]
            variables = {**IMAGE_ENVIRONMENT, **service["environment"]}
            self._environment = {name: self._localise(value) for name, value in variables.items()}
            programs = Path(sys.executable).parent
        else:
            self._command = service["command"]
            broker = find_broker(self._command[0])
            self._environment, programs = (
                {**broker.environment, **service.get("environment", {})},
                Path(broker.path).parent,
            )
        self._environment["PATH"] = f"{programs}{os.pathsep}{os.environ['PATH']}"

    def port(self, inside):
        return self._ports.setdefault(int(inside), free_port())

    @property
    def published_ports(self):
        return [self.port(port["target"]) for port in self._service["ports"]]

    def _localise(self, text):
        if re.fullmatch(r"\d{4}", text):
            return str(self.port(text))
        if address := re.fullmatch(r"127.0.0.1:(\d+)", text):
            return f"127.0.0.1:{self.port(address[1])}"
        if url := re.fullmatch(r"(\w+)://([\w.-]+):(\d+)(.*)", text):
            host = self if url[2] == "127.0.0.1" else self._peers[url[2]][0]
            return f"{url[1]}://127.0.0.1:{host.port(url[3])}{url[4]}"
        return str({**self._mounts, "0.0.0.0": "127.0.0.1"}.get(text, text))

    def start(self):
        self.process = self._cluster.run(list(map(self._localise, self._command)), self._environment)

    def is_healthy(self):
        command = list(map(self._localise, self._service["healthcheck"]["test"][1:]))
        return subprocess.run(command, env={**os.environ, **self._environment}, capture_output=True).returncode == 0

    def listeners(self):
        return {c.laddr for c in psutil.Process(self.process.pid).net_connections() if c.status == psutil.CONN_LISTEN}


@pytest.mark.skipif(not shutil.which("wget"), reason="the health check of NATS needs wget")
async def test_the_services_own_commands_serve_with_three_workers(read_services, cluster):
    services = read_services()
    order = graphlib.TopologicalSorter({name: service.get("depends_on", {}) for name, service in services.items()})
    containers = {}
    for name in order.static_order():
        for other, dependency in services[name].get("depends_on", {}).items():
            if dependency["condition"] == "service_healthy":
                wait_until(containers[other][0].is_healthy)
        containers[name] = [Container(cluster, services[name], containers) for _ in range(3 if name == "worker" else 1)]
        for container in containers[name]:
            assert not container.is_healthy()
            container.start()
    for replicas in containers.values():
        for container in replicas:
            wait_until(container.is_healthy, 60)
            assert {address.ip.removeprefix("::ffff:") for address in container.listeners()} == {"127.0.0.1"}

    (gateway,), (scheduler,), (nats,) = containers["gateway"], containers["scheduler"], containers["nats"]
    cluster.http_port, cluster.grpc_port = gateway.published_ports
    (cluster.metrics_port,), (cluster.nats_port,) = scheduler.published_ports, nats.published_ports
    cluster.wait_for("add_one", instances=3)
    workers_heard = set()

    def every_worker_has_answered():
        with ThreadPoolExecutor(8) as pool:
            for x, response in enumerate(pool.map(lambda x: cluster.infer("add_one", body_of(x)), range(32))):
                assert floats_in(response.json) == [x + 1]
                workers_heard.add(response.headers["inferfleet-instance"])
        return len(workers_heard) == 3

    wait_until(every_worker_has_answered)
    assert [cluster.request("GET", "/v2", None, {"host": name}).status for name in ("gateway", "a.example")] == [
        200,
        403,
    ]
    with tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{cluster.grpc_port}") as client:
        assert client.is_model_ready("add_one")
    async with cluster.producer() as producer:
        assert floats_in(await producer.ask("add_one", body_of(41.0))) == [42.0]
    assert list(cluster.folder.glob("mounts/nats/jetstream/*/streams/*add_one"))
    assert list(cluster.folder.glob("mounts/redis/append*"))

    # Health follows the broker, both ways.
    roles = [gateway, scheduler, *containers["worker"]]
    nats.process.stop()
    wait_until(lambda: not any(role.is_healthy() for role in roles))
    nats.start()
    wait_until(lambda: all(role.is_healthy() for role in roles))
    assert floats_in(cluster.infer("add_one", body_of(1.0)).json) == [2.0]

    assert [role.process.stop() for role in roles] == [0] * len(roles)


def test_every_image_can_send_webhooks():
    assert '"/source[webhooks,${EXTRA}]"' in DOCKERFILE
