"""The NATS server that `up` runs: who may connect to it, how it stores, and how `up` asks through it."""

import argparse
import asyncio
import contextlib
import json
import re
import secrets
import subprocess
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from ...runtime.addresses import is_loopback
from ...runtime.process import StartError
from ...runtime.secret_files import read_secret
from ...schemas.wire.names import producer_inbox
from ...schemas.wire.tenants import key_id
from .brokers import Program

_ANSWER_SECONDS = 5.0
# NATS's own name for the account of a server that has no others, and the permission set's for the fleet's.
_ONLY_ACCOUNT, _FLEET_ACCOUNT = "$G", "FLEET"
# What producers publish to, and where that reaches the fleet.
_SERVICES = {
    "infer.>": "infer.>",
    "call.>": "call.>",
    "cancel.*": "cancel.*",
    "jobs.>": "jobs.>",
    "queues": "queues.all",
}
# The same as deploy/nats/permissions.conf, which has the reasons.
_PERMISSION_SET = """accounts {
  FLEET {
    jetstream: enabled
    users: [{ %(fleet)s }]
    exports: [
      { service: "%(namespace)s.unchecked.infer.>", accounts: [PRODUCERS] }
      { service: "%(namespace)s.unchecked.call.>", accounts: [PRODUCERS], response_threshold: "24h" }
      { service: "%(namespace)s.unchecked.cancel.*", accounts: [PRODUCERS] }
      { service: "%(namespace)s.unchecked.jobs.>", accounts: [PRODUCERS], response_threshold: "24h" }
      { service: "%(namespace)s.unchecked.queues.all", accounts: [PRODUCERS] }
      { stream: %(inboxes)s, accounts: [PRODUCERS] }
    ]
    imports: [
      { stream: { account: PRODUCERS, subject: %(fleet_inboxes)s } }
      { service: { account: SYSTEM, subject: "$SYS.REQ.ACCOUNT.PRODUCERS.*" }, to: "$SYS.REQ.ACCOUNT.PING.*" }
    ]
  }
  PRODUCERS {
    SUBMIT: [
      "%(namespace)s.infer.>", "%(namespace)s.call.>", "%(namespace)s.cancel.*", "%(namespace)s.queues"
      "%(namespace)s.jobs.>", %(fleet_inboxes)s
    ]
    users: [%(producers)s]
    exports: [
      { stream: %(fleet_inboxes)s, accounts: [FLEET] }
    ]
    imports: [
      %(services)s
      { stream: { account: FLEET, subject: %(inboxes)s } }
    ]
  }
  SYSTEM { exports: [{ service: "$SYS.REQ.ACCOUNT.PRODUCERS.*", response_type: stream, accounts: [FLEET] }] }
}
system_account: SYSTEM
"""


@dataclass(frozen=True)
class Login:
    """The credentials with the fleet's own rights on NATS. All are empty where it asks for none."""

    user: str
    password: str = field(repr=False)
    token: str = field(repr=False)
    is_generated: bool = False

    @classmethod
    def of(cls, options: argparse.Namespace, is_gateway_locked: bool) -> "Login":
        password, token = options.nats_password, options.nats_token
        if options.nats_password_file:
            password = read_secret(options.nats_password_file, "--nats-password-file")
        if options.nats_token_file:
            token = read_secret(options.nats_token_file, "--nats-token-file")
        if bool(options.nats_user) != bool(password) or (password and token):
            raise StartError("NATS takes either --nats-user with a password, or a token")
        if password or token:
            return cls(options.nats_user, password, token)
        if is_gateway_locked:
            return cls("fleet", secrets.token_hex(32), "", is_generated=True)
        if not is_loopback(options.nats_host):
            raise StartError(
                f"--nats-host {options.nats_host} opens NATS beyond this machine, so it needs credentials: --api-keys, "
                "--nats-user with --nats-password-file or INFERFLEET_NATS_PASSWORD, "
                "or --nats-token-file or INFERFLEET_NATS_TOKEN"
            )
        return cls("", "", "")

    @property
    def is_needed(self) -> bool:
        return bool(self.password or self.token)

    @property
    def greeting(self) -> str:
        """The line with which a client logs in."""
        fields = {"user": self.user, "pass": self.password, "auth_token": self.token}
        return f"CONNECT {json.dumps({**fields, 'verbose': False, 'headers': True, 'no_responders': True})}\r\n"


def access_config(login: Login, api_keys: Collection[str], namespace: str, reply_prefix: str) -> str:
    """The part of nats-server's file that says who may connect. As flags, it would show in a process list."""
    given = {"user": login.user, "password": login.password, "token": login.token}
    fleet = ", ".join(f"{name}: {_quoted(value)}" for name, value in given.items() if value)
    if not api_keys:
        return f"authorization {{ {fleet} }}\n" if fleet else ""
    producers = (
        f'{{ user: "{key_id(key)}", password: {_quoted(key)}, permissions: '
        f"{{ publish: $SUBMIT, subscribe: {_quoted(producer_inbox(reply_prefix, key_id(key)) + '>')} }} }}"
        for key in api_keys
    )
    services = (
        f'{{ service: {{ account: FLEET, subject: "{namespace}.unchecked.{inside}" }}, '
        f'to: "{namespace}.{rest}", share: true }}'
        for rest, inside in _SERVICES.items()
    )
    return _PERMISSION_SET % {
        "namespace": namespace,
        "fleet": fleet,
        "inboxes": _quoted(f"{reply_prefix}producer.>"),
        "fleet_inboxes": _quoted(f"{reply_prefix}fleet.>"),
        "producers": "\n".join(producers),
        "services": "\n".join(services),
    }


def storage_config(server: Program, store: Path) -> str:
    """The part of nats-server's file that says how JetStream stores. With `store` as a flag, it would not reload."""
    said = subprocess.run([server.path, "--version"], env=server.environment, capture_output=True, text=True).stdout
    # 2.9 syncs every two minutes, and refuses the setting.
    sync = "" if re.search(r"\bv2\.9\.", said) else ', sync_interval: "1s"'
    # The usual limit follows the free space, and NATS would leave out streams that were made when there was more.
    return f"jetstream {{ store_dir: {_quoted(str(store))}, max_file_store: {1 << 50}{sync} }}\n"


def move_streams(store: Path, has_accounts: bool) -> None:
    """Moves the stored streams to the fleet's account, which changes when keys are turned on or off."""
    before, now = (_ONLY_ACCOUNT, _FLEET_ACCOUNT) if has_accounts else (_FLEET_ACCOUNT, _ONLY_ACCOUNT)
    if (store / "jetstream" / before).is_dir():
        # NATS may have made the new one, and left it empty.
        with contextlib.suppress(OSError):
            (store / "jetstream" / now / "streams").rmdir()
        with contextlib.suppress(OSError):
            (store / "jetstream" / before).rename(store / "jetstream" / now)


def _quoted(text: str) -> str:
    return '"' + "".join(f"\\x{byte:02x}" for byte in text.encode(errors="surrogateescape")) + '"'


async def ask(host: str, port: int, login: Login, prefix: str, subject: str, body: str) -> bytes | None:
    """The answer to one request in ASCII, or None if there is none. It spares `up` the memory that nats-py costs."""
    inbox = prefix + secrets.token_hex(10)
    with contextlib.suppress(OSError, EOFError):
        async with asyncio.timeout(_ANSWER_SECONDS):
            reader, writer = await asyncio.open_connection(host, port)
            with contextlib.closing(writer):
                request = f"PUB {subject} {inbox} {len(body)}\r\n{body}\r\n"
                writer.write(f"{login.greeting}SUB {inbox} 1\r\n{request}".encode())
                # "No responders" comes as HMSG.
                while (words := (await reader.readline()).split()) and words[0] not in (b"HMSG", b"-ERR"):
                    if words[0] == b"MSG":
                        return await reader.readexactly(int(words[-1]))
    return None
