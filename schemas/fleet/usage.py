"""What a tenant has used of a model."""

from msgspec import Struct


class TenantUsage(Struct, array_like=True, gc=False):
    # Those that have ended, the failures among them.
    requests: int = 0
    failures: int = 0
    model_seconds: float = 0.0
    prompt_tokens: int = 0
    completion_tokens: int = 0
