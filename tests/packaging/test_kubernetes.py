"""deploy/kubernetes without a cluster: its commands run as local processes, and the signal is read as KEDA reads it."""

import asyncio
import contextlib
import os
import re
import shutil
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
import redis
import tritonclient.grpc
import yaml
from prometheus_client.parser import text_string_to_metric_families

from inferfleet.cli.options import build_parser, variable_for
from inferfleet.cli.up.brokers import find_broker
from inferfleet.client import InferenceError
from inferfleet.runtime.process import spawn
from support.callers import body_of, floats_in
from support.models import Puppet
from support.ports import free_port
from support.processes import INFERFLEET
from support.proxy import Proxy
from support.sequences import PATIENT, STATE, Tally, output, step
from support.waiting import PATIENCE, until, wait_until

FOLDER = Path(__file__).parents[2] / "deploy" / "kubernetes"
KUSTOMIZATION = yaml.safe_load((FOLDER / "kustomization.yaml").read_text())
OBJECTS = [found for name in KUSTOMIZATION["resources"] for found in yaml.safe_load_all((FOLDER / name).read_text())]


def of_kind(*kinds):
    return {found["metadata"]["name"]: found for found in OBJECTS if found["kind"] in kinds}


PODS = {name: found["spec"]["template"] for name, found in of_kind("Deployment", "StatefulSet").items()}
CONTAINERS = {name: pod["spec"]["containers"][0] for name, pod in PODS.items()}
(SCALED,) = [found["spec"] for found in of_kind("ScaledObject").values()]
WORKER = SCALED["scaleTargetRef"]["name"]
(TRIGGER,) = SCALED["triggers"]
MODEL = "add_one"
SECRETS = {
    "brokers": {"INFERFLEET_NATS_PASSWORD": "for1nats", "INFERFLEET_REDIS_PASSWORD": "for1redis"},
    "api-keys": {"INFERFLEET_INFER_KEYS": "for1callers"},
}


def environment_of(name):
    variables = {}
    for source in CONTAINERS[name].get("envFrom", ()):
        ((kind, found),) = source.items()
        variables |= SECRETS[found["name"]] if kind == "secretRef" else of_kind("ConfigMap")[found["name"]]["data"]
    for entry in CONTAINERS[name].get("env", ()):
        found = entry["valueFrom"]["secretKeyRef"]
        variables[entry["name"]] = SECRETS[found["name"]][found["key"]]
    return variables


@pytest.fixture
def options(monkeypatch):
    for variable in [name for name in os.environ if name.startswith("INFERFLEET_")]:
        monkeypatch.delenv(variable)

    def parse(name):
        with monkeypatch.context() as patch:
            for variable, value in environment_of(name).items():
                patch.setenv(variable, value)
            return build_parser().parse_args(CONTAINERS[name]["args"])

    return {name: parse(name) for name in of_kind("Deployment")}


def behind(service, port):
    """The workload and the container's port that a Service's port leads to."""
    spec = of_kind("Service")[service]["spec"]
    (name,) = [name for name, pod in PODS.items() if spec["selector"].items() <= pod["metadata"]["labels"].items()]
    (target,) = [entry["targetPort"] for entry in spec["ports"] if entry["port"] == port]
    return name, {entry["name"]: entry["containerPort"] for entry in CONTAINERS[name]["ports"]}[target]


def flag_of(name, flag):
    arguments = CONTAINERS[name]["args"]
    return arguments[arguments.index(flag) + 1]


def test_arguments_and_variables_parse_and_addresses_lead_to_listening_ports(options):
    known = {variable_for(flag) for parsed in options.values() for flag in vars(parsed)}
    for name, parsed in options.items():
        assert environment_of(name).keys() - SECRETS["api-keys"].keys() <= known and parsed.host == "0.0.0.0"
        for broker, url in (("nats", urlsplit(parsed.nats_url)), ("redis", urlsplit(parsed.redis_url))):
            assert behind(url.hostname, url.port) == (broker, int(flag_of(broker, "--port")))
        if "model_repository" in parsed:
            assert [mount["mountPath"] for mount in CONTAINERS[name]["volumeMounts"]] == parsed.model_repository
    assert behind("gateway", 8000) == ("gateway", options["gateway"].http_port)
    assert behind("gateway", 8001) == ("gateway", options["gateway"].grpc_port)
    assert behind("metrics", 8002) == ("scheduler", options["scheduler"].metrics_port)
    assert all("/" not in container["image"] for container in CONTAINERS.values())


def test_pods_have_time_to_drain(options):
    program, pause = CONTAINERS["gateway"]["lifecycle"]["preStop"]["exec"]["command"]
    assert program == "sleep"
    for name, before in (("gateway", int(pause)), (WORKER, 0)):
        assert PODS[name]["spec"]["terminationGracePeriodSeconds"] > before + options[name].drain_timeout


def test_the_autoscaler_watches_the_workers_model_down_to_zero(options):
    assert SCALED["minReplicaCount"] == 0 and "replicas" not in of_kind("Deployment")[WORKER]["spec"]
    assert options[WORKER].models == [MODEL]
    metadata = TRIGGER["metadata"]
    assert (TRIGGER["type"], metadata["format"], metadata["targetValue"]) == ("metrics-api", "prometheus", "1")
    address = urlsplit(metadata["url"])
    service, namespace, _ = address.hostname.split(".")
    assert namespace == KUSTOMIZATION["namespace"]
    assert behind(service, address.port) == ("scheduler", options["scheduler"].metrics_port)


@pytest.mark.skipif(not shutil.which("kustomize") and not shutil.which("kubectl"), reason="needs kustomize or kubectl")
def test_kustomize_builds_every_file():
    command = ["kustomize", "build"] if shutil.which("kustomize") else ["kubectl", "kustomize"]
    built = subprocess.check_output([*command, FOLDER], env={**os.environ, "KUBECONFIG": os.devnull})
    assert len(list(yaml.safe_load_all(built))) == len(OBJECTS)
    assert {file.name for file in FOLDER.iterdir()} == {"kustomization.yaml", *KUSTOMIZATION["resources"]}


class Pods:
    """The manifests' own commands and environments, with their addresses and mounts moved to this host."""

    def __init__(self, cluster):
        self.cluster, self.monitor_port = cluster, free_port()
        text = of_kind("ConfigMap")["nats"]["data"]["nats.conf"].replace(":8222", f":{self.monitor_port}")
        broker = find_broker("nats-server")
        if b"v2.9." in subprocess.check_output([broker.path, "-v"], env=os.environ | broker.environment):
            # The image's release has this setting, and 2.9 refuses it.
            text = re.sub("sync_interval: .*", "", text)
        (config := cluster.folder / "nats.conf").write_text(text)
        self._local = {
            "/etc/inferfleet/nats.conf": config,
            "0.0.0.0": "127.0.0.1",
            "/data": cluster.folder,
            "/models": cluster.repository,
            "4222": cluster.nats_port,
            "6379": cluster.redis_port,
            "8000": cluster.http_port,
            "8001": cluster.grpc_port,
            "8002": cluster.metrics_port,
            "nats://nats:4222": cluster.nats_url,
            "redis://redis:6379": cluster.redis_url,
            MODEL: f"{MODEL},tally",
        }

    def start(self, name, port=None, **variables):
        container = CONTAINERS[name]
        arguments = [self._local.get(argument, argument) for argument in container["args"]]
        environment = {variable: self._local.get(value, value) for variable, value in environment_of(name).items()}
        environment |= variables
        if "command" in container:
            *shell, program = container["command"]
            broker = find_broker(program)
            return self.cluster.run([*shell, broker.path, *arguments], environment | broker.environment, port)
        return self.cluster.run([*INFERFLEET, *arguments], environment, port)

    def wanted(self, model=MODEL):
        """What KEDA's metrics-api scaler reads; None where it reports an error."""
        metadata = TRIGGER["metadata"]
        name, label, value = re.fullmatch(
            r'(\w+){(\w+)="(.+)"}', metadata["valueLocation"].replace(MODEL, model)
        ).groups()
        with contextlib.suppress(ConnectionError):
            page = self.cluster.request("GET", urlsplit(metadata["url"]).path, port=self.cluster.metrics_port)
            families = text_string_to_metric_families(page.content.decode())
            samples = [sample for family in families if family.name == name for sample in family.samples]
            return next((sample.value for sample in samples if sample.labels[label] == value), None)

    def lag(self, model, consumer):
        """Waiting and running requests, as an autoscaler that reads the broker's consumers counts them."""
        (account,) = self.cluster.request("GET", "/jsz?consumers=true", port=self.monitor_port).json["account_details"]
        (stream,) = [one for one in account["stream_detail"] if one["name"] == f"inferfleet_{model}"]
        (found,) = [one for one in stream["consumer_detail"] if one["name"] == consumer]
        return found["num_pending"] + found["num_ack_pending"]

    def passes(self, probe):
        with contextlib.suppress(ConnectionError):
            return self.cluster.get(CONTAINERS["gateway"][probe]["httpGet"]["path"]).status == 200


@pytest.fixture
def pods(cluster):
    pods = Pods(cluster)
    # It has no version 1.
    config = "max_batch_size: 1 dynamic_batching { priority_levels: 2 default_priority_level: 2 }"
    pods.puppet = Puppet(cluster.repository, MODEL, config, versions=(7,))
    pods.tally = Tally(cluster.repository, "tally", f"{PATIENT} oldest {{}} {STATE}")
    pods.nats = pods.start("nats", cluster.nats_port)
    pods.start("redis", cluster.redis_port), pods.start("scheduler")
    wait_until(lambda: pods.wanted() == pods.wanted("tally") == 0)
    return pods


@pytest.mark.parametrize(("broker", "variable"), [("nats", "PASSWORD"), ("redis", "REDISCLI_AUTH")])
def test_a_broker_does_not_start_with_an_empty_password(cluster, broker, variable):
    process = Pods(cluster).start(broker, **{variable: ""})
    assert process.popen.wait(PATIENCE) != 0 and variable in process.log


async def test_with_keys_on_a_pod_without_credentials_finds_no_way_in(pods, cluster):
    gateway = pods.start("gateway")
    await until(lambda: gateway.events("gateway is ready"))
    assert cluster.infer(MODEL, body_of()).status == 401
    with pytest.raises(InferenceError, match="UNAUTHENTICATED"):
        await cluster.client().infer(MODEL, {})
    with pytest.raises(redis.AuthenticationError), redis.Redis("127.0.0.1", cluster.redis_port, retry=None) as stranger:
        stranger.ping()
    with tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{cluster.grpc_port}") as client:
        assert client.is_server_live()

    # Here every port is on loopback, so it is the configuration that shows where monitoring listens in a pod.
    probe = urlsplit(CONTAINERS["nats"]["readinessProbe"]["exec"]["command"][-1])
    assert f'http: "{probe.netloc}"' in of_kind("ConfigMap")["nats"]["data"]["nats.conf"]
    assert probe.hostname == "127.0.0.1"
    assert cluster.request("GET", f"{probe.path}?{probe.query}", port=pods.monitor_port).status == 200
    ports = {one.laddr.port for one in psutil.Process(pods.nats.pid).net_connections() if one.status == "LISTEN"}
    assert ports == {cluster.nats_port, pods.monitor_port}


async def test_any_request_asks_for_a_worker_from_zero_and_the_signal_returns_there(pods, cluster):
    gateway = pods.start("gateway")
    await until(lambda: gateway.events("gateway is ready"))
    assert pods.passes("readinessProbe") and pods.passes("livenessProbe") and not cluster.is_ready()
    path, key = f"/v2/models/{MODEL}/versions/7/infer", {"authorization": "Bearer for1callers"}
    pinned = spawn(asyncio.to_thread(cluster.request, "POST", path, body_of(priority=1), key))
    async with cluster.producer(user="fleet", password="for1nats") as producer:
        first = await producer.send("tally", step(1, start=True))
        # By then they no longer count as arrivals, but only as what waits.
        await until(lambda: cluster.metric("inferfleet_queue_oldest_age_seconds", MODEL) > 1)
        await until(lambda: not any(one.value for one in cluster.samples("inferfleet_queue_arrivals_per_second")))
        assert pods.wanted() == pods.wanted("tally") == 1

        pods.start(WORKER)
        assert floats_in((await pinned).json) == [8.0] and output(await first) == 1
        await until(lambda: pods.wanted() == 0)
        # A sequence keeps its worker between steps.
        assert pods.wanted("tally") == 1
        assert output(await producer.ask("tally", step(1, end=True))) == 2
        await until(lambda: pods.wanted("tally") == 0)

    # With no broker the signal is missing, and not 0, so KEDA leaves the workers alone.
    pods.nats.kill()
    await until(lambda: pods.wanted() is None)


async def test_a_gateway_is_ready_while_it_reaches_the_fleet_even_if_every_model_fails(pods, cluster):
    async with Proxy(cluster.nats_port) as proxy:
        proxy.cut()
        pods.start("gateway", cluster.http_port, INFERFLEET_NATS_URL=f"nats://127.0.0.1:{proxy.port}")
        assert pods.passes("livenessProbe") and not pods.passes("readinessProbe")
        proxy.mend()
        await until(lambda: pods.passes("readinessProbe"))

        for model in cluster.repository.glob("*/*/model.py"):
            model.write_text("raise OSError('no weights')")
        pods.start(WORKER)
        key = {"authorization": "Bearer for1callers"}
        for model in (MODEL, "tally"):
            path = f"/v2/models/{model}/ready"
            await until(lambda path=path: b"no weights" in cluster.request("GET", path, headers=key).content)
        assert pods.passes("readinessProbe") and not cluster.is_ready()

        # The rest of the fleet goes on, and nothing tells this gateway that its connection is dead.
        proxy.cut()
        await until(lambda: not pods.passes("readinessProbe"))
        assert pods.passes("livenessProbe") and pods.wanted() == 0
        proxy.mend()
        await until(lambda: pods.passes("readinessProbe"))


@pytest.mark.parametrize("departure", ["hands back", "is killed"])
async def test_the_signal_and_the_consumers_lag_reach_zero_when_delivered_requests_end_without_a_worker(
    pods, cluster, departure
):
    worker = pods.start(WORKER)
    async with cluster.producer(user="fleet", password="for1nats") as producer:
        # A quick model keeps a standing pull, so the instance takes more than it runs.
        await producer.ask_all(MODEL, [body_of()] * 20)
        running = await producer.send(MODEL, {"id": "running", **body_of(gate="go")})
        unwanted = await producer.send(MODEL, body_of(gate="never"))
        late = await producer.send(MODEL, body_of(gate="never", timeout=3_000_000))
        held_step = await producer.send("tally", step(1, start=True, gate="go"))
        await until(lambda: "running" in pods.puppet.started and pods.tally.batches)
        consumer_info = producer.connection.jetstream().consumer_info
        assert (await consumer_info(f"inferfleet_{MODEL}", "default")).num_ack_pending > 1
        if departure == "is killed":
            worker.kill()
        else:
            worker.popen.terminate()
            await until(lambda: cluster.metric("inferfleet_instances_ready", MODEL) == 0)
            pods.puppet.open("go"), pods.tally.open("go")
            assert floats_in(await running) == [8.0] and await until(lambda: worker.popen.poll() == 0)
        for model, sent in ((MODEL, unwanted), (MODEL, running), ("tally", held_step)):
            await producer.cancel(model, sent)
        assert (await late)["error"]["code"] == "DEADLINE_EXCEEDED"
        await until(lambda: pods.wanted() == pods.lag(MODEL, "default") == pods.lag("tally", "sequences") == 0)
