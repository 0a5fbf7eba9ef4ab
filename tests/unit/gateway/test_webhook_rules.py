"""Which webhooks may be called, their signatures and their pauses. Nothing here opens a connection."""

import time

import pytest
import yarl
from hypothesis import given
from hypothesis import strategies as st
from standardwebhooks import Webhook, WebhookVerificationError

from inferfleet.gateway.jobs.webhooks.rules import RETRY_SECONDS, WebhookRules, next_pause
from inferfleet.gateway.options import GatewayOptions
from inferfleet.runtime.process import StartError
from inferfleet.schemas.errors import InferenceError

SECRET, OLD_SECRET = "n" * 32, "o" * 32
HOSTS = ["Hooks.example", "127.0.0.1:9000", "[::1]:9000"]


def rules(hosts=HOSTS, secret=SECRET, **others):
    return WebhookRules(GatewayOptions(webhook_hosts=hosts, webhook_secret=secret, **others))


@pytest.mark.parametrize(
    ("url", "called"),
    [
        ("https://hooks.example/a%2Fb?to=x@y", "https://hooks.example:443/a%2Fb?to=x@y"),
        ("HTTP://HOOKS.EXAMPLE:80", "http://hooks.example:80/"),
        ("http://127.0.0.1:9000//other.example", "http://127.0.0.1:9000//other.example"),
        ("http://[::1]:9000/", "http://[::1]:9000/"),
    ],
)
def test_a_named_host_may_be_called(url, called):
    assert rules().receiver_of(url).url == called


@pytest.mark.parametrize(
    "url",
    [
        *("http://other.example/", "http://hooks.example.other.example/", "http://sub.hooks.example/"),
        *("http://hooks.example@other.example/", "http://user:word@hooks.example/", "http://hooks.example:80@other/"),
        *("http://hooks.example\\@other.example/", "http://hooks.example\\.other/", "http:\\\\hooks.example/"),
        *("http://hooks.example:8080/", "http://hooks.example:443/", "http://hooks.example:0/", "http://127.0.0.1/"),
        *("http://127.0.0.1:9001/", "http://127.0.0.1:09000/", "http://127.1:9000/", "http://localhost:9000/"),
        *("http://hooks.example#@other/", "http://hooks%2eexample/", "http://hoo\u212as.example/", "//hooks.example/"),
        *("http://hooks.example/\r\nx: y", "http://hooks.example/\n", "http://hooks.example/a b", "hooks.example", ""),
        *("ftp://hooks.example/", "http://hooks.example/, http://other/", "http://hooks.example/" + "a" * 2048),
    ],
    ids=lambda url: url[:50],
)
def test_any_other_url_is_refused(url):
    with pytest.raises(InferenceError, match="INVALID_ARGUMENT: Inferfleet-Webhook"):
        rules().receiver_of(url)


@given(st.lists(st.sampled_from(["other", "80", *":@/\\?#[].%;"]), max_size=6).map("".join))
def test_the_http_client_finds_the_host_that_was_checked(rest):
    try:
        receiver = rules().receiver_of("http://hooks.example" + rest)
    except InferenceError:
        return
    url = yarl.URL(receiver.url, encoded=True)
    assert (url.host, url.port, url.user) == ("hooks.example", 80, None)


def test_they_are_off_until_hosts_are_named():
    with pytest.raises(InferenceError, match=r"webhooks are off .*--webhook-hosts"):
        WebhookRules(GatewayOptions()).receiver_of("https://hooks.example/")


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"secret": ""}, "needs a secret"),
        ({"secret": "short"}, "at least 32"),
        *(({"hosts": [host]}, "HOST or HOST:PORT") for host in ("*", "https://hooks.example", "a/b", "a:70000")),
    ],
)
def test_settings_that_cannot_work_stop_the_start(settings, said):
    with pytest.raises(StartError, match=said):
        rules(**settings)


def test_only_a_tenants_own_secrets_pass_the_specifications_library(tmp_path):
    (file := tmp_path / "secret").write_text(f"{SECRET}\r\n{OLD_SECRET}\r\n", "utf-8-sig")
    headers = rules(secret="", webhook_secret_file=str(file)).signed_headers("ann", "msg_1", b'{"a":1}', time.time())
    for fleet_secret in (SECRET, OLD_SECRET):
        assert Webhook(rules(secret=fleet_secret).secret_of("ann")).verify(b'{"a":1}', headers) == {"a": 1}
    for tenant, body in [("bob", b'{"a":1}'), ("", b'{"a":1}'), ("ann", b'{"a":2}')]:
        with pytest.raises(WebhookVerificationError):
            Webhook(rules().secret_of(tenant)).verify(body, headers)


def test_pauses_double_up_to_an_hour_and_end_after_a_day():
    pauses = []
    while pause := next_pause(sum(pauses), 0, 0):
        pauses.append(pause)
    assert pauses[:5] == [1, 1, 2, 4, 8] and max(pauses) == 3600 and 0 <= sum(pauses) - RETRY_SECONDS < 3600
    assert [next_pause(0, 30, 0), next_pause(0, 1e99, 0), next_pause(8, 0, 1)] == [30, 3600, 10]
