"""The gateway's own settings."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..schemas.jobs import JobLimits

_JOBS = JobLimits()


@dataclass(frozen=True)
class GatewayOptions:
    http_port: int = 8000
    # 0 serves no gRPC.
    grpc_port: int = 8001
    # The name in the server's metadata.
    id: str = "inferfleet"
    allow_client_shm: bool = False
    strict_readiness: bool = False
    drain_timeout: float = 30.0
    api_keys: Path | None = None
    allowed_hosts: Sequence[str] = ()
    # Empty forwards none.
    http_header_forward_pattern: str = ""
    grpc_header_forward_pattern: str = ""
    # PEM files, for HTTP and gRPC alike. With a CA, callers need a certificate that it signed.
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    max_header_bytes: int = 64 << 10
    body_timeout: float = 30.0
    max_connections: int = 32_768
    max_job_bytes: int = _JOBS.max_job_bytes
    max_job_storage: int = _JOBS.max_job_storage
    max_waiting_jobs: int = _JOBS.max_waiting_jobs
    job_timeout: float = _JOBS.job_timeout
    job_retention: float = _JOBS.job_retention
    # Each is HOST or HOST:PORT. With none, webhooks are off.
    webhook_hosts: Sequence[str] = ()
    webhook_secret: str = field(default="", repr=False)
    webhook_secret_file: str = ""
