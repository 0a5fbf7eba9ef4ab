"""Works out from a repository's URL and the environment how to reach its bucket, and as whom.

With no credentials, the storage library would ask the cloud's metadata address for some. That happens here only where
a variable asks for it.
"""

import configparser
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ...schemas.errors import LoadError
from ...schemas.fleet.listing import is_safe_path

USE_METADATA = "INFERFLEET_CLOUD_METADATA"
_FORMS = {
    "s3": "s3://bucket/path, s3://host:port/bucket/path or s3://https://host:port/bucket/path",
    "gs": "gs://bucket/path",
    "as": "as://account/container/path",
}
_PLACES = {
    "s3": r"(?:(?:(?P<scheme>https?)://(?=[^/]+/)|(?=[^/]+:\d+/))(?P<host>[\w.:\[\]-]+)/)?(?P<bucket>[\w.-]+)",
    "gs": r"(?P<bucket>[\w.-]+)",
    "as": r"(?P<host>[\w.-]+)/(?P<bucket>[\w$-]+)",
}
# Each entry is one complete way to sign, which the library reads from the environment by itself.
_SIGNING_VARIABLES = {
    "s3": [
        ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
        ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
        ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
        ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
    ],
    "gs": [("GOOGLE_APPLICATION_CREDENTIALS",), ("GOOGLE_SERVICE_ACCOUNT",), ("GOOGLE_SERVICE_ACCOUNT_KEY",)],
    "as": [
        ("AZURE_STORAGE_ACCOUNT_KEY",),
        ("AZURE_STORAGE_SAS_TOKEN",),
        ("AZURE_CLIENT_ID", "AZURE_TENANT_ID", "AZURE_CLIENT_SECRET"),
        ("AZURE_CLIENT_ID", "AZURE_TENANT_ID", "AZURE_FEDERATED_TOKEN_FILE"),
    ],
}
_OTHER_VARIABLES = {
    "s3": ("AWS_SESSION_TOKEN", "AWS_REGION", "AWS_DEFAULT_REGION"),
    "gs": (),
    "as": ("AZURE_STORAGE_KEY",),
}
_ENDPOINT_VARIABLES = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "gs": ("GOOGLE_BASE_URL",),
    "as": ("AZURE_STORAGE_ENDPOINT",),
}


class Access(NamedTuple):
    kind: str
    bucket: str
    prefix: str
    options: dict[str, Any]
    is_unsigned: bool
    allows_http: bool


def access_to(url: str, environment: Mapping[str, str]) -> Access:
    kind, _, rest = url.partition("://")
    shown = re.sub(r"(?<=://).*@", "", url).partition("?")[0]
    if kind not in _FORMS:
        raise LoadError(f"{shown} is not a folder, and does not start with s3://, gs:// or as://")
    match = re.fullmatch(_PLACES[kind] + r"(?:/(?P<prefix>[^?]*))?", rest)
    prefix = re.sub("/+", "/", match["prefix"] or "").strip("/") if match else ""
    if not match or (prefix and not is_safe_path(prefix)):
        raise LoadError(f"{shown} must have the form {_FORMS[kind]}, with no credentials and no query")
    _check_variables(kind, environment)
    has_variables = any(all(environment.get(name) for name in names) for names in _SIGNING_VARIABLES[kind])
    uses_metadata = environment.get(USE_METADATA, "").lower() in ("1", "true", "yes", "on")
    endpoint = next(filter(None, map(environment.get, _ENDPOINT_VARIABLES[kind])), "")
    options: dict[str, Any] = {"base_url" if kind == "gs" else "endpoint": endpoint} if endpoint else {}
    secrets: dict[str, str] = {}
    if kind == "s3":
        profile = _aws_profile(environment)
        if match["host"]:
            endpoint = f"{match['scheme'] or 'http'}://{match['host']}"
            options |= {"endpoint": endpoint, "aws_endpoint_url_s3": endpoint}
        if "region" in profile and not (environment.get("AWS_REGION") or environment.get("AWS_DEFAULT_REGION")):
            options["region"] = profile["region"]
        if profile.get("aws_access_key_id") and profile.get("aws_secret_access_key"):
            keys = ("access_key_id", "secret_access_key", "session_token")
            secrets = {key: profile[f"aws_{key}"] for key in keys if f"aws_{key}" in profile}
    elif kind == "gs":
        if os.path.isfile(file := _home(environment) / ".config/gcloud/application_default_credentials.json"):
            secrets = {"application_credentials": str(file)}
    else:
        options["account_name"] = match["host"].removesuffix(".blob.core.windows.net")
        secrets = {"account_key": key} if (key := environment.get("AZURE_STORAGE_KEY")) else {}
        uses_metadata |= environment.get("AZURE_STORAGE_AUTH_TYPE") in ("managed_identity", "default")
    is_unsigned = not (has_variables or secrets or uses_metadata)
    options |= {} if has_variables else secrets
    return Access(kind, match["bucket"], prefix, options, is_unsigned, endpoint.startswith("http://"))


def _check_variables(kind: str, environment: Mapping[str, str]) -> None:
    """Refuses the mistakes in the environment at which the library would panic, or quote a secret."""
    names = {name for way in _SIGNING_VARIABLES[kind] for name in way} | set(_OTHER_VARIABLES[kind])
    for name in sorted(filter(environment.get, {*names, *_ENDPOINT_VARIABLES[kind]})):
        value = environment[name]
        if name == "GOOGLE_SERVICE_ACCOUNT_KEY":
            is_right, expected = value.lstrip().startswith("{"), "a JSON object"
        elif name in _ENDPOINT_VARIABLES[kind]:
            is_right, expected = re.fullmatch(r"https?://[\w.:\[\]-]+(/\S*)?", value), "http://host or https://host"
        elif kind == "gs":
            is_right, expected = os.path.exists(value), "the path of a file that exists"
        else:
            is_right, expected = value.isprintable(), "one line, with no line break at its end"
        if not is_right:
            raise LoadError(f"the variable {name} must be {expected}")


def _home(environment: Mapping[str, str]) -> Path:
    """The user's home folder, or without one a path that holds nothing."""
    home = environment.get("HOME") or os.path.expanduser("~")
    return Path(os.devnull if home == "~" else home)


def _aws_profile(environment: Mapping[str, str]) -> dict[str, str]:
    """Reads the profile that `aws configure` wrote."""
    name, folder, profile = environment.get("AWS_PROFILE") or "default", _home(environment) / ".aws", {}
    for file, section in (
        (environment.get("AWS_CONFIG_FILE") or folder / "config", name if name == "default" else f"profile {name}"),
        (environment.get("AWS_SHARED_CREDENTIALS_FILE") or folder / "credentials", name),
    ):
        parser = configparser.ConfigParser(interpolation=None, strict=False)
        try:
            parser.read(file, encoding="utf-8-sig")
        except (configparser.Error, UnicodeError):
            # The parser's own message would quote the line, which may be a secret.
            raise LoadError(f"{file} is not in the format that `aws configure` writes") from None
        profile |= dict(parser[section]) if section in parser else {}
    return profile
