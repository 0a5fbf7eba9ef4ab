"""Calls the fleet that these tests share, and receives its webhooks."""

import contextlib
import threading
import time
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import openai

from support.batch_files import EMBEDDINGS
from support.waiting import PATIENCE, wait_until

LARGEST, STORAGE = 4 << 20, 8 << 20


class Receiver(ThreadingHTTPServer):
    """Keeps each call by its path, and answers with what `answers` has for that path, or 204."""

    request_queue_size = 128

    def __init__(self):
        self.calls, self.answers = defaultdict(list), {}

        class Handler(BaseHTTPRequestHandler):
            def do_POST(this):
                body = this.rfile.read(int(this.headers["content-length"] or 0))
                self.calls[this.path].append(SimpleNamespace(body=body, headers=dict(this.headers), at=time.time()))
                status, headers = self.answers.get(this.path, lambda: (204, {}))()
                with contextlib.suppress(OSError):
                    this.send_response(status)
                    for name, value in {"content-length": "0", **headers}.items():
                        this.send_header(name, value)
                    this.end_headers()

            do_GET = do_POST

            def log_message(self, *_):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def url(self, path):
        return f"http://{self.host}{path}"

    def wait_for(self, path, count=1):
        wait_until(lambda: len(self.calls[path]) >= count, 120)
        return self.calls[path]


def wait_until_ready(fleet):
    wait_until(fleet.is_ready)
    for model in "embedder", "gated":
        wait_until(lambda model=model: ask(fleet, "GET", f"/v2/models/{model}/ready").status == 200)


def ask(fleet, method, path, body=None, name="ann", **headers):
    return fleet.request(method, path, body, {"authorization": f"Bearer s3cret-{name}", **headers})


def client_of(fleet, name="ann"):
    url, direct = f"http://127.0.0.1:{fleet.http_port}/v1", openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=url, api_key=f"s3cret-{name}", max_retries=0, timeout=PATIENCE, http_client=direct)


def ids_in(lines):
    return [line["custom_id"] for line in lines]


def vectors_in(lines):
    return [line["response"]["body"]["data"][0]["embedding"] for line in lines]


def seen_by(folder):
    return (folder / "seen").read_text("utf-8").splitlines() if (folder / "seen").exists() else []


def submit(fleet, webhook=None, name="ann", text="hook", model="embedder"):
    headers = {"prefer": "respond-async"} | ({"inferfleet-webhook": webhook} if webhook else {})
    return ask(fleet, "POST", EMBEDDINGS, {"model": model, "input": text}, name, **headers)
