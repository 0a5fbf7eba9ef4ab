import base64

import pytest

from inferfleet.gateway.grants import Grant, Right
from inferfleet.gateway.http import routes
from inferfleet.gateway.http.origins import Hosts, refuse_other_sites
from inferfleet.gateway.keys import Keys, right_of_action, right_of_method
from inferfleet.gateway.keys_file import KeysFile
from inferfleet.gateway.options import GatewayOptions
from inferfleet.gateway.tls import server_context
from inferfleet.runtime.process import StartError
from inferfleet.schemas.errors import InferenceError
from inferfleet.schemas.wire.tenants import key_id
from support.credentials import Certificates, as_windows_file


def load(file, environment):
    return Keys(KeysFile(file, environment).grants)


def verdict(keys, authorization, right=Right.INFER):
    try:
        keys.require(authorization, right)
    except InferenceError as error:
        assert "s3cret" not in error.message
        return error.code


def basic(text):
    return "Basic " + base64.b64encode(text).decode()


def test_keys_come_from_a_file_and_from_variables_and_keep_their_highest_right(tmp_path):
    as_windows_file(file := tmp_path / "keys", "# ours\n\ninfer a  # the shop\nmanage b\ninfer b\ninfer d")
    keys = load(file, {"INFERFLEET_INFER_KEYS": "c, e", "INFERFLEET_MANAGE_KEYS": "d"})
    assert [verdict(keys, f"Bearer {key}") for key in "abcde"] == [None] * 5
    assert [key for key in "abcde" if verdict(keys, f"Bearer {key}", Right.MANAGE) is None] == ["b", "d"]
    assert verdict(keys, "Bearer a", Right.MANAGE) == "PERMISSION_DENIED" and verdict(keys, None, Right.OPEN) is None
    assert not (off := load(None, {})).is_on and verdict(off, None, Right.MANAGE) is None


def test_only_a_whole_key_in_a_known_scheme_counts():
    keys = Keys({"s3cret:1": Grant(Right.INFER, "")})
    for good in ("bearer  s3cret:1 ", basic(b"anyone:s3cret:1"), basic(b":s3cret:1")):
        assert verdict(keys, good) is None
    bad = [None, "", "Bearer", "Bearer s3cret", "Bearer s3cret:11", "Bearer S3CRET:1", "s3cret:1", "Digest s3cret:1"]
    bad += [basic(b"s3cret:1"), basic(b":\xff"), "Basic é", "Basic =", "Bearer \udcff"]
    assert {verdict(keys, header) for header in bad} == {"UNAUTHENTICATED"}


def test_a_key_is_a_tenant_of_its_own_unless_it_names_one(tmp_path):
    as_windows_file(file := tmp_path / "keys", "infer a\ninfer b tenant=shop # theirs\nmanage c\ttenant=shop\nmanage b")
    keys = load(file, {"INFERFLEET_INFER_KEYS": "d"})
    a, b, c, d = (keys.require(f"Bearer {key}", Right.INFER).tenant for key in "abcd")
    # As `printf a | sha256sum` begins.
    assert (a, b, c) == ("ca978112ca1bbdca", "shop", "shop") and d not in (a, b)
    assert [keys.grant_of_user(user).tenant for user in (a, key_id("b"), "alice")] == [a, "shop", "alice"]


BAD_FILES = ["", "# none", "s3cret", "admin s3cret", "infer s3cret more", "infer s3creté", "infer s3cret tenant="]
BAD_FILES += ["infer a tenant=s3cret\ninfer a tenant=other", "infer s3cret tenant=" + "n" * 129]


@pytest.mark.parametrize("text", BAD_FILES)
def test_a_bad_file_of_keys_stops_the_start_and_is_not_quoted(tmp_path, text):
    as_windows_file(file := tmp_path / "keys", text)
    for given in ((file, {}), (tmp_path / "s3cret", {}), (None, {"INFERFLEET_MANAGE_KEYS": ", "})):
        with pytest.raises(StartError, match=r"--api-keys|INFERFLEET_MANAGE_KEYS") as refusal:
            load(*given)
        assert "s3cret" not in str(refusal.value)


def test_only_health_is_open_and_what_is_unknown_needs_the_right_to_manage():
    without_key = {action for action, _, _ in routes._PATHS if not right_of_action(action)}
    assert without_key == {"live", "server_ready", "connected"}
    assert right_of_action("new") is right_of_method("New") is right_of_method("RepositoryModelLoad") is Right.MANAGE


def test_a_browser_can_manage_only_from_the_gateways_own_page():
    ours = {"host": "fleet:8000", "origin": "http://fleet:8000"}
    for headers in ({}, ours, {"origin": "https://proxy", "sec-fetch-site": "same-origin"}):
        refuse_other_sites(headers)
    for changes in ({"origin": "http://other"}, {"origin": "null"}, {"sec-fetch-site": "same-site"}):
        with pytest.raises(InferenceError, match="another site"):
            refuse_other_sites(ours | changes)


def test_without_keys_a_gateway_on_loopback_answers_only_to_names_that_no_site_can_have():
    hosts = Hosts("127.0.0.1", ["Fleet.example:8000"])
    for host in ("", "localhost:8000", "LOCALHOST.", "a.localhost", "127.0.0.1:1", "[::1]:80", "::1", "fleet.example"):
        hosts.require(host)
    for host in ("other.example:8000", "localhost.other.example", "127.0.0.1.other.example", "a.fleet.example", "[x]"):
        with pytest.raises(InferenceError, match="--allowed-hosts"):
            hosts.require(host)
    checked = [("127.0.0.1", []), ("localhost", []), ("0.0.0.0", ["gateway"]), ("0.0.0.0", []), ("127.0.0.1", ["*"])]
    assert [Hosts(*given).are_checked for given in checked] == [True, True, True, False, False]


def test_tls_files_that_will_not_do_are_named(tmp_path):
    made = Certificates(tmp_path)
    for files, said in [
        ({"tls_client_ca": made.ca}, "needs both"),
        ({"tls_cert": made.cert, "tls_key": "missing"}, "cannot read .*missing"),
        ({"tls_cert": made.key, "tls_key": made.cert}, "PEM"),
        ({"tls_cert": made.cert, "tls_key": made.client_key}, "not the certificate's"),
        ({"tls_cert": made.cert, "tls_key": made.key, "tls_client_ca": made.key}, "holds no certificate"),
    ]:
        with pytest.raises(StartError, match=said):
            server_context(GatewayOptions(**{name: tmp_path / file for name, file in files.items()}), "h2")
