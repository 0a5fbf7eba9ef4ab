"""One `up` with keys, TLS and a password on NATS, called with real clients and with names that try to get out."""

import contextlib
import http.client
import json
import os
import pickle
import shutil
import subprocess
from pathlib import Path
from urllib.parse import quote

import gevent.ssl
import grpc
import msgpack
import nats
import numpy as np
import openai
import psutil
import pytest
import tritonclient.grpc
import tritonclient.http
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.utils import InferenceServerException

from inferfleet.schemas.wire.names import escape
from support.callers import PlainProducer, Response, body_of, floats_in
from support.credentials import Certificates, as_windows_file
from support.models import Puppet
from support.ports import free_port
from support.processes import INFERFLEET
from support.rpc import about_symbol, reflection_of
from support.waiting import PATIENCE, wait_until

INFER, MANAGE, NATS_PASSWORD = "s3cret-infer", "s3cret-manage", '2 s3cret"$\\é'
WEBHOOK_SECRET = "s3cret-webhooks-" * 2
ODD_NAME = 'a.> *"{b}<i>é%2F'
ODD_ID = 'x\r\nset-cookie: 1\r\n\n{"event": "forged"}\x1b[2J'


def bearer(key):
    return {"authorization": f"Bearer {key}"} if key else {}


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    fleet = shared_cluster
    Puppet(fleet.repository, ODD_NAME)
    Puppet(fleet.folder, "outside")
    tls = fleet.tls = Certificates(fleet.folder / "tls")
    flags = ["--tls-cert", tls.cert, "--tls-key", tls.key, "--grpc-port", fleet.grpc_port, "--log-level=debug"]
    flags += ["--api-keys", as_windows_file(fleet.folder / "keys", f"infer {INFER}"), "--nats-user=me"]
    flags += [
        "--model-control-mode=explicit",
        "--load-model=*",
        "--strict-readiness",
        "--repository-cache",
        fleet.folder / "cache",
    ]
    variables = {"INFERFLEET_MANAGE_KEYS": MANAGE, "INFERFLEET_NATS_PASSWORD": NATS_PASSWORD}
    variables |= {"INFERFLEET_WEBHOOK_SECRET": WEBHOOK_SECRET, "INFERFLEET_WEBHOOK_HOSTS": "127.0.0.1:1,127.0.0.1:2"}
    # That one is meant for some other broker.
    fleet.process = fleet.up(*flags, environment={**variables, "INFERFLEET_NATS_CREDS": "/nowhere"})
    return fleet


def ask(fleet, method, path, key=None, body=None, headers=None, port=None, with_identity=False):
    context = fleet.tls.context(with_identity)
    link = http.client.HTTPSConnection("127.0.0.1", port or fleet.http_port, timeout=PATIENCE, context=context)
    with contextlib.closing(link):
        link.request(method, path, body and json.dumps(body), {**bearer(key), **(headers or {})})
        response = link.getresponse()
        return Response(response.status, response.headers, response.read())


def model_path(name=ODD_NAME):
    return f"/v2/models/{quote(name, safe='')}"


def input_for(library):
    return library.InferInput("x", [1, 1], "FP32").set_data_from_numpy(np.float32([[1]]))


def test_each_route_needs_its_right(fleet):
    assert f"https://127.0.0.1:{fleet.http_port}" in fleet.process.log and "need an API key" in fleet.process.log
    model = model_path()
    routes = {
        (200, 200, 200): ["GET /v2/health/live", "GET /v2/health/ready", "GET /v2/health/connected"],
        (401, 200, 200): [f"GET {path}" for path in ("/v2", model, f"{model}/config", f"{model}/ready", "/v1/models")]
        + [f"GET {model}/stats", "GET /v2/fleet/queues", "GET /v2/fleet/usage", "GET /ui", "GET /v2/jobs"]
        + ["GET /v1/files", "GET /v1/batches", "GET /v2/webhooks/secret"],
        (401, 400, 400): [f"POST {model}/infer", f"POST {model}/generate", "POST /v1/completions"],
        (401, 403, 200): [
            "POST /v2/repository/index",
            "POST /v2/repository/models/none/unload",
            "GET /v2/logging",
            "GET /v2/trace/setting",
            "GET /v2/systemsharedmemory/status",
        ],
    }
    for statuses, lines in routes.items():
        for line in lines:
            found = tuple(ask(fleet, *line.split(), key).status for key in (None, INFER, MANAGE))
            assert found == statuses, line
    refusal = ask(fleet, "GET", model_path("none"), "s3cret-wrong")
    assert refusal.status == 401 and 'Basic realm="inferfleet"' in refusal.headers.get_all("www-authenticate")
    elsewhere = {"origin": "https://elsewhere.example"}
    assert ask(fleet, "POST", "/v2/repository/models/none/unload", MANAGE, headers=elsewhere).status == 403
    with pytest.raises((OSError, http.client.HTTPException)):
        fleet.get("/v2/health/live")


def test_tritonclient_over_https(fleet):
    address = f"127.0.0.1:{fleet.http_port}"
    trusting = {"ssl": True, "ssl_context_factory": lambda: gevent.ssl.create_default_context(cafile=fleet.tls.ca)}
    with tritonclient.http.InferenceServerClient(address, **trusting) as client:
        name, inputs = ODD_NAME, [input_for(tritonclient.http)]
        assert client.infer(name, inputs, headers=bearer(INFER)).as_numpy("y") == [[2]]
        with pytest.raises(InferenceServerException, match="an API key is needed"):
            client.infer(name, inputs)


def test_tritonclient_over_grpc_with_tls(fleet):
    inputs = [input_for(tritonclient.grpc)]
    with tritonclient.grpc.InferenceServerClient(
        fleet.grpc_address, ssl=True, root_certificates=fleet.tls.ca
    ) as client:
        assert client.is_server_ready()
        assert client.infer(ODD_NAME, inputs, headers=bearer(INFER)).as_numpy("y") == [[2]]
        assert client.get_model_repository_index(headers=bearer(MANAGE)).models[0].name == ODD_NAME
        for key in (None, "s3cret-wrong"):
            with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
                client.infer(ODD_NAME, inputs, headers=bearer(key))
        with pytest.raises(InferenceServerException, match="PERMISSION_DENIED"):
            client.unload_model(ODD_NAME, headers=bearer(INFER))
        heard = []
        for number, key in enumerate((INFER, None), 1):
            client.start_stream(lambda result, error: heard.append(error or result.as_numpy("y")), headers=bearer(key))
            with contextlib.suppress(InferenceServerException):
                client.async_stream_infer(ODD_NAME, inputs)
            wait_until(lambda number=number: len(heard) >= number)
            client.stop_stream()
        assert heard[0] == [[2]] and "UNAUTHENTICATED" in str(heard[1])
    trust = grpc.ssl_channel_credentials(Path(fleet.tls.ca).read_bytes())
    with grpc.secure_channel(fleet.grpc_address, trust) as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=PATIENCE)
        assert health.status == health.SERVING
        reflect, question = reflection_of(channel), [about_symbol("inference.ModelConfig")]
        assert b"max_batch_size" in next(reflect(iter(question), PATIENCE, list(bearer(INFER).items())))
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            next(reflect(iter(question), PATIENCE))


def test_the_openai_client(fleet):
    def models(key):
        link = openai.DefaultHttpxClient(verify=fleet.tls.context(), trust_env=False)
        with openai.OpenAI(base_url=f"https://127.0.0.1:{fleet.http_port}/v1", api_key=key, http_client=link) as client:
            return client.models.list()

    assert models(INFER).object == "list"
    with pytest.raises(openai.AuthenticationError) as refusal:
        models("s3cret-wrong")
    assert refusal.value.code == "invalid_api_key"


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_curl_with_a_key_as_a_password(fleet):
    command = ["curl", "-sf", "--noproxy", "*", "--cacert", fleet.tls.ca, "--anyauth", "--user", f"me:{MANAGE}"]
    assert "log_info" in json.loads(
        subprocess.check_output([*command, f"https://127.0.0.1:{fleet.http_port}/v2/logging"])
    )


def test_a_gateway_with_a_client_ca_admits_only_its_certificates(fleet):
    tls, http_port, grpc_port = fleet.tls, free_port(), free_port()
    flags = ["--tls-cert", tls.cert, "--tls-key", tls.key, "--tls-client-ca", tls.ca, "--nats-user=me"]
    flags += ["--http-port", http_port, "--grpc-port", grpc_port]
    gateway = fleet.role("gateway", *flags, environment={"INFERFLEET_NATS_PASSWORD": NATS_PASSWORD})
    wait_until(lambda: gateway.events("gateway is ready"))
    assert ask(fleet, "GET", "/v2", port=http_port, with_identity=True).status == 200
    with pytest.raises(OSError):
        ask(fleet, "GET", "/v2", port=http_port)
    trusting = {"url": f"127.0.0.1:{grpc_port}", "ssl": True, "root_certificates": tls.ca}
    identity = {"private_key": tls.client_key, "certificate_chain": tls.client_cert}
    with tritonclient.grpc.InferenceServerClient(**trusting, **identity) as client:
        assert client.is_server_live()
    with tritonclient.grpc.InferenceServerClient(**trusting) as client, pytest.raises(InferenceServerException):
        client.is_server_live()
    gateway.kill()


def test_up_does_not_open_nats_beyond_the_host_without_credentials(cluster):
    process = cluster.run([*INFERFLEET, "up", "--model-repository", cluster.repository, "--nats-host", "192.0.2.1"])
    assert process.popen.wait(PATIENCE) == 1 and "so it needs credentials" in process.log


def test_odd_names_and_ids_stay_text_in_subjects_headers_labels_and_logs(fleet):
    response = ask(fleet, "POST", f"{model_path()}/infer", INFER, {**body_of(), "id": ODD_ID})
    assert floats_in(response.json) == [2.0] and response.json["id"] == ODD_ID and "set-cookie" not in response.headers
    assert escape(ODD_NAME) in response.headers["inferfleet-instance"]
    for name in ("*", ">", "a.>", "a b\r\nPUB x 0\r\n", ODD_ID, "\0"):
        refusal = ask(fleet, "POST", f"{model_path(name)}/infer", INFER, body_of())
        assert refusal.status == 404 and "set-cookie" not in refusal.headers, name
    wait_until(lambda: fleet.metric("nv_inference_request_success", ODD_NAME) > 0)
    assert {sample.labels["model"] for sample in fleet.samples() if "model" in sample.labels} == {ODD_NAME}
    wait_until(lambda: any(event.get("request_id") == ODD_ID for event in fleet.process.events()))
    assert not fleet.process.events("forged") and "\x1b" not in fleet.process.log


def test_a_load_cannot_read_or_write_outside_its_folder(fleet):
    outside, content = fleet.folder / "outside", b"x"
    config = json.dumps({"backend": "python"})
    orders = [(name, {}) for name in ("..", "../outside", str(outside), ".", "..\\outside")]
    orders += [(name, {"config": config, "file:1/escaped": content}) for name in ("..", "../outside", "a\nb")]
    orders += [
        ("m", {"config": config, f"file:{path}": content}) for path in ("../../../../escaped", f"/{outside}/escaped")
    ]
    orders += [
        (ODD_NAME, {"config": json.dumps({"backend": "python", "default_model_filename": f"{outside}/1/model.py"})})
    ]
    with tritonclient.grpc.InferenceServerClient(
        fleet.grpc_address, ssl=True, root_certificates=fleet.tls.ca
    ) as client:
        for name, parameters in orders:
            files = {key: data for key, data in parameters.items() if key.startswith("file:")}
            with pytest.raises(InferenceServerException, match=r"no repository has it|model's name|inside the model's"):
                client.load_model(name, bearer(MANAGE), parameters.get("config"), files or None)
    assert not list(fleet.folder.rglob("escaped"))
    assert {entry["name"] for entry in ask(fleet, "POST", "/v2/repository/index", MANAGE).json} == {ODD_NAME}


def test_readiness_needs_no_key_and_so_names_no_model(fleet):
    parameters = {"config": json.dumps({"backend": "onnxruntime", "max_batch_size": -1}), "file:1/model.onnx": "eA=="}
    assert ask(fleet, "POST", "/v2/repository/models/hidden/load", MANAGE, {"parameters": parameters}).status == 400
    unready = ask(fleet, "GET", "/v2/health/ready")
    assert ask(fleet, "POST", "/v2/repository/models/hidden/unload", MANAGE).status == 200
    assert unready.status == 400 and b"hidden" not in unready.content


async def test_a_pickle_is_never_run(fleet):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(fleet.folder / "unpickled"),)

    data, model = pickle.dumps(Payload()), escape(ODD_NAME)
    connection = await nats.connect(fleet.nats_url, user="me", password=NATS_PASSWORD)
    producer = PlainProducer(connection, "inferfleet")
    await producer.store(model, data)
    assert b"INVALID_ARGUMENT" in (await connection.request(f"inferfleet.call.{model}", data, PATIENCE)).data
    as_array = {b"nd": True, b"kind": b"O", b"type": "|O", b"shape": [1], b"data": data}
    for datatype, content in (("OBJECT", data), ("BYTES", data), ("FP32", as_array)):
        tensor = {"name": "x", "datatype": datatype, "shape": [1, 1], "data": content}
        assert (await producer.ask(model, {"inputs": [tensor]}))["error"]["code"] == "INVALID_ARGUMENT"
    await producer.store(model, msgpack.packb({"inputs": msgpack.ExtType(1, data)}))
    assert floats_in(await producer.ask(model, body_of())) == [2.0]
    await connection.close()
    assert not (fleet.folder / "unpickled").exists()


def test_secrets_stay_out_of_logs_and_command_lines_and_models_get_no_keys(fleet):
    family = [psutil.Process(fleet.process.pid), *fleet.process.descendants()]
    assert "s3cret" not in fleet.process.log + str([process.cmdline() for process in family])
    for secret in MANAGE, WEBHOOK_SECRET:
        assert [process.cmdline()[-1] for process in family[1:] if secret in process.environ().values()] == ["gateway"]
