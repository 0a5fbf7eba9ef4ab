"""`inferfleet cancel`: cancels jobs and batches through a gateway, so that a key's rights apply."""

import argparse
from urllib.parse import quote, urlencode

from ..runtime.process import StartError
from ..runtime.settings import Settings
from .bench.connecting import gateway_link
from .bench.link import Failure
from .tables import printable


async def run(options: argparse.Namespace, settings: Settings) -> None:
    query = "" if options.tenant is None else "?" + urlencode({"tenant": options.tenant}, errors="surrogateescape")
    unknown = 0
    async with gateway_link(settings, options) as link:
        for name in options.ids:
            kind = "/v1/batches" if name.startswith("batch_") else "/v2/jobs"
            route = f"{kind}/{quote(name, safe='', errors='surrogateescape')}/cancel{query}"
            try:
                outcome = (await link.ask("POST", route, "status"))["status"]
            except Failure as failure:
                if not str(failure).startswith("HTTP 404"):
                    raise
                outcome, unknown = "not found", unknown + 1
            print(printable(f"{name}: {outcome}"))
    if unknown:
        raise StartError(f"{unknown} not found; another tenant's need --tenant, as `inferfleet status` shows it")
