"""Small models in the hub's format, with random weights and MiniLM's tokenizer, and a hub on loopback."""

import contextlib
import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def require_on_hub(*names):
    from huggingface_hub import hf_hub_download

    for name in names:
        try:
            hf_hub_download(name, "config.json")
        except Exception as error:
            pytest.skip(f"cannot fetch {name}: {error}")


def save_bert(folder, head="Model", positions=32, **settings):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.BertConfig(**SMALL, max_position_embeddings=positions, initializer_range=0.5, **settings)
    getattr(transformers, f"Bert{head}")(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MINILM).save_pretrained(folder)
    return folder


def save_embedder(folder, pooling="mean", *, include_prompt=True, **options):
    """With a dense layer, no normalisation, and a limit of 24 tokens."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

    encoder = Transformer(str(save_bert(folder)), max_seq_length=24)
    modules = [encoder, Pooling(16, pooling, include_prompt=include_prompt), Dense(16, 8)]
    SentenceTransformer(modules=modules, **options).save(str(folder), create_model_card=False)
    return folder


def save_image_classifier(folder):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.ViTConfig(**SMALL, image_size=32, patch_size=8, num_labels=7, initializer_range=0.5)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    transformers.ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(folder)
    return folder


class _Hub(BaseHTTPRequestHandler):
    """Serves org/model, whose commits are folders. org/gated lists its files and gives none."""

    def do_GET(self):
        parts = unquote(urlsplit(self.path).path).strip("/").removeprefix("api/models/").split("/")
        name, (action, revision, *path) = "/".join(parts[:2]), parts[2:] or ["revision", "main"]
        commit = self.server.main if revision == "main" else revision
        if name not in ("org/model", "org/gated"):
            return self._send(404, headers={"X-Error-Code": "RepoNotFound"})
        if (folder := self.server.commits.get(commit)) is None:
            return self._send(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
        tags = {file: hashlib.sha1(content).hexdigest() for file, content in files.items()}
        if action == "revision":
            return self._send(200, json.dumps({"id": name, "sha": commit}).encode())
        if action == "tree":
            tree = [{"type": "file", "path": file, "size": len(files[file]), "oid": tags[file]} for file in files]
            return self._send(200, json.dumps(tree).encode())
        if name == "org/gated":
            return self._send(403, headers={"X-Error-Code": "GatedRepo"})
        self.server.fetched.add(file := "/".join(path))
        return self._send(200, files[file], {"X-Repo-Commit": commit, "ETag": f'"{tags[file]}"'})

    do_HEAD = do_GET

    def _send(self, status, body=b"{}", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def local_hub(home, commits):
    """`main` is the first commit until a test moves it. Processes need `environment` to use this hub."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Hub) as server:
        server.commits, server.main, server.fetched = commits, next(iter(commits)), set()
        server.environment = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_TOKEN": ""}
        server.environment |= {"HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub"), "no_proxy": "127.0.0.1"}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
