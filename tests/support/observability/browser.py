"""Headless Chromium, which can reach nothing but 127.0.0.1."""

import contextlib

from support.programs import installed

_FLAGS = (
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync", "--no-proxy-server"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


@contextlib.asynccontextmanager
async def chromium():
    program = installed("chromium", "chromium-browser", "google-chrome")
    from playwright.async_api import async_playwright

    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=_FLAGS, timeout=120_000)
        try:
            yield browser
        finally:
            await browser.close()
