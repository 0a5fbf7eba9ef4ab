import os
from pathlib import Path

import pytest

from inferfleet.cli.options import build_parser
from inferfleet.cli.up.triton_flags import translate
from inferfleet.runtime.process import StartError
from inferfleet.schemas.urls import without_credentials


@pytest.fixture(params=["=", " "], ids=["joined", "apart"])
def parse(request, monkeypatch):
    """The options that differ from the defaults, and the warnings."""
    for variable in [name for name in os.environ if name.startswith("INFERFLEET_")]:
        monkeypatch.delenv(variable)

    def parse(line):
        given = [part for flag in line.split() for part in flag.replace("=", request.param, 1).split()]
        arguments, warnings = translate(["--model-repository", "a", *given])
        options, usual = (vars(build_parser().parse_args(["up", *a])) for a in (arguments, ["--model-repository=a"]))
        return {name: value for name, value in options.items() if value != usual[name]}, warnings

    return parse


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("--model-store=b --model-repository=c", {"model_repository": ["a", "b", "c"]}),
        ("--log-verbose=2", {"log_level": "debug"}),
        ("--log-verbose=0 --log-info=true --log-warning=1 --log-error=on", {}),
        ("--log-info=false", {"log_level": "warning"}),
        ("--log-warning=0 --log-info=0", {"log_level": "error"}),
        ("--log-level=error --log-verbose=1", {"log_level": "error"}),
        ("--log-format=default", {"log_format": "text"}),
        ("--log-format=ISO8601", {"log_format": "json"}),
        ("--log-format=json", {"log_format": "json"}),
        ("--host=::1", {"host": "::1"}),
        ("--http-address=::1 --grpc-address=[::1] --metrics-address=::1", {"host": "::1"}),
        ("--allow-grpc=false --grpc-port=9 --grpc-address=0.0.0.0", {"grpc_port": 0}),
        ("--allow-metrics=False --allow-grpc=True --allow-http=true --grpc-use-ssl=false", {"metrics_port": 0}),
        ("--model-config-name=prod --strict-model-config=false", {"model_config_name": "prod"}),
        ("--backend-config=tensorflow,version=2", {"backend_config": ["tensorflow,version=2"]}),
        ("--disable-auto-complete-config --http-port=8000", {"backend_config": ["auto-complete-config=false"]}),
        ("--strict-model-config=true", {"backend_config": ["auto-complete-config=false"]}),
        ("--exit-timeout-secs=5", {"drain_timeout": 5}),
        ("--exit-timeout-secs=0", {"drain_timeout": 0.001}),
        ("--exit-on-error=true --strict-readiness=1", {"exit_on_error": True, "strict_readiness": True}),
        ("--cache-config=local,size=1048576", {"cache_bytes": 1 << 20}),
        ("--response-cache-byte-size=0", {"cache_bytes": 0}),
        ("--http-max-input-size=99 --allow-client-shm=true", {"max_request_bytes": 99, "allow_client_shm": True}),
        ("--model-control-mode=explicit --load-model=*", {"model_control_mode": "explicit", "load_model": ["*"]}),
    ],
)
def test_a_flag_with_a_meaning_here_sets_ours(parse, line, options):
    assert parse(line) == (options, [])


@pytest.mark.parametrize(
    "line",
    [
        "--backend-config=python,shm-region-prefix-name=secret",
        "--backend-config=intra_op_thread_count=2",
        "--backend-config=tensorrt,default-max-batch-size=2",
        "--cache-config=redis,password=secret",
        "--cuda-memory-pool-byte-size=0:1000",
        "--grpc-server-key=secret --grpc-use-ssl=false",
        "--log-warning=false",
        "--log-error=false",
    ],
)
def test_a_flag_without_one_gets_one_line_that_leaves_out_its_value(parse, line):
    options, [warning] = parse(line)
    assert options == {} and warning.startswith(line.split()[0].partition("=")[0])
    assert "has no effect" in warning and "secret" not in warning and "\n" not in warning


@pytest.mark.parametrize(("flag", "more"), [("ssl", {}), ("ssl-mutual", {"tls_client_ca": Path("r")})])
def test_tls_for_grpc_turns_on_ours_and_says_that_http_has_it_too(parse, flag, more):
    options, [warning] = parse(f"--grpc-server-cert=c --grpc-use-{flag}=1 --grpc-server-key=k --grpc-root-cert=r")
    assert options == {"tls_cert": Path("c"), "tls_key": Path("k"), **more} and "HTTP too" in warning


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("--grpc-use-ssl=true", "needs --grpc-server-cert"),
        ("--grpc-use-ssl-mutual=1 --grpc-server-cert=c --grpc-server-key=k", "needs --grpc-root-cert"),
        ("--grpc-use-ssl", "needs a value"),
        ("--grpc-use-ssl --log-info=0", "needs a value"),
        ("--grpc-use-ssl=ture", "is not true or false"),
        ("--http-restricted-api=model-repository:admin=secret", "use --api-keys"),
        ("--grpc-restricted-protocol=health:admin=secret", "use --api-keys"),
        ("--backend-config=python,token=secret", "'python,token' is not supported"),
        ("--backend-config=secret", "must be BACKEND,NAME=VALUE"),
        ("--backend-config=tensorrt,plugins=secret.so", "is not supported"),
        ("--backend-config=tensorrt,version-compatible=false", "must be true"),
        ("--backend-config=tensorflow,version=1", "must be 2"),
        ("--backend-config=default-max-batch-size=-1", "must be a whole number"),
        ("--allow-http=false", "cannot be turned off"),
        ("--http-address=0.0.0.0 --grpc-address=127.0.0.1", "must agree"),
        ("--metrics-address=127.0.0.1 --host=0.0.0.0", "must agree"),
        ("--log-verbose=much", "--log-verbose: 'much' is not a whole number"),
    ],
)
def test_protection_that_is_not_given_and_bad_values_are_refused(parse, line, said):
    with pytest.raises(StartError, match=said) as refusal:
        parse(line)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    "url",
    ["s3://b/m", "s3://key:secret@b/m", "s3://key:se/c?r@et,@b/m", "s3://b/m?signature=secret", "s3://k:a://z@b/m"],
)
def test_a_url_is_shown_without_its_credentials(url):
    assert without_credentials(url) == "s3://b/m"
