"""TLS for the gateway's listeners."""

import ssl

from ..runtime.certificates import load_authority, load_identity
from ..runtime.process import StartError
from .options import GatewayOptions


def server_context(options: GatewayOptions, alpn: str) -> ssl.SSLContext | None:
    """A listener's TLS context, or None without a certificate. `alpn` is "http/1.1" or "h2". Raises StartError."""
    if not (options.tls_cert or options.tls_key or options.tls_client_ca):
        return None
    if not (options.tls_cert and options.tls_key):
        raise StartError("TLS needs both --tls-cert and --tls-key")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.set_alpn_protocols([alpn])
    load_identity(context, options.tls_cert, options.tls_key, "--tls-cert and --tls-key")
    if options.tls_client_ca:
        load_authority(context, options.tls_client_ca, "--tls-client-ca")
        context.verify_mode = ssl.CERT_REQUIRED
    return context
