"""Settings that every role shares."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from ..schemas.wire.limits import DEFAULT_LIMITS, RequestLimits
from ..schemas.wire.names import DEFAULT_NAMESPACE, DEFAULT_REPLY_PREFIX, Names, producer_inbox
from ..schemas.wire.tenants import key_id

DEFAULT_NATS_URL = "nats://127.0.0.1:4222"
USUAL_BACKENDS = "/opt/tritonserver/backends"


@dataclass(frozen=True)
class Settings:
    nats_url: str = field(default=DEFAULT_NATS_URL, repr=False)
    redis_url: str = field(default="redis://127.0.0.1:6379", repr=False)
    namespace: str = DEFAULT_NAMESPACE
    reply_prefix: str = DEFAULT_REPLY_PREFIX
    max_request_bytes: int = 1 << 30
    max_tensors: int = DEFAULT_LIMITS.tensors
    max_rank: int = DEFAULT_LIMITS.rank
    max_elements: int = DEFAULT_LIMITS.elements
    max_values: int = DEFAULT_LIMITS.values
    max_fields: int = DEFAULT_LIMITS.fields
    max_nesting: int = DEFAULT_LIMITS.nesting
    max_buffered_bytes: int = 4 << 30
    stall_timeout: float = 30.0
    cache_bytes: int = 256 << 20
    shared_memory: bool = True
    backend_directory: str = USUAL_BACKENDS
    host: str = "127.0.0.1"
    # 0 serves no metrics.
    metrics_port: int = 0
    otlp_endpoint: str | None = None
    trace_ratio: float | None = None
    log_level: str = "info"
    log_format: str = "auto"
    # Where this process listens for replies. Empty for the fleet's own place, which is apart from its producers'.
    inbox_prefix: str = ""
    nats_user: str = ""
    nats_password: str = field(default="", repr=False)
    nats_token: str = field(default="", repr=False)
    redis_password: str = field(default="", repr=False)
    # The names of files.
    nats_password_file: str = ""
    nats_token_file: str = ""
    nats_nkey: str = ""
    nats_creds: str = ""
    nats_ca: str = ""
    nats_cert: str = ""
    nats_key: str = ""
    redis_password_file: str = ""
    redis_ca: str = ""
    redis_cert: str = ""
    redis_key: str = ""

    @property
    def has_nats_credentials(self) -> bool:
        given = (self.nats_user, self.nats_token, self.nats_token_file, self.nats_nkey, self.nats_creds, self.nats_cert)
        return any(given) or "@" in self.nats_url

    def as_producer(self, api_key: str) -> "Settings":
        """The settings of a producer that logs in to NATS with an API key."""
        user = key_id(api_key)
        inbox_prefix = producer_inbox(self.reply_prefix, user)
        return replace(self, nats_user=user, nats_password=api_key, inbox_prefix=inbox_prefix)

    @cached_property
    def names(self) -> Names:
        return Names(self.namespace)

    @cached_property
    def limits(self) -> RequestLimits:
        return RequestLimits(
            self.max_tensors, self.max_rank, self.max_elements, self.max_values, self.max_fields, self.max_nesting
        )
