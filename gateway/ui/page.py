"""The page at /ui. Its style and script travel inside it, and its policy allows only those, by their digests."""

import base64
import functools
import hashlib
from pathlib import Path

from ..http.server.heads import Headers

_STYLES = ("style.css", "playground.css")
# They are joined into one module, so they share their names. The last never returns.
_SCRIPTS = (
    *("elements.js", "charts.js", "fleet.js", "models.js", "requests.js", "usage.js", "jobs.js"),
    *("json.js", "fields.js", "schema.js", "tensors.js", "forms.js", "calls.js", "curl.js", "playground.js"),
    "main.js",
)


@functools.cache
def page() -> tuple[Headers, bytes]:
    style, script = "\n".join(map(_read, _STYLES)), "\n".join(map(_read, _SCRIPTS))
    html = _read("index.html").replace("/* style */", style).replace("/* script */", script)
    policy = (
        f"default-src 'none'; script-src {_source(script)}; style-src {_source(style)}; img-src data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    )
    headers = [
        ("content-type", "text/html; charset=utf-8"),
        ("content-security-policy", policy),
        ("x-content-type-options", "nosniff"),
        ("cache-control", "no-store"),
    ]
    return headers, html.encode()


def _read(name: str) -> str:
    return (Path(__file__).with_name("assets") / name).read_text("utf-8")


def _source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
