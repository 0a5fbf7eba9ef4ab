"""A model repository in object storage, read through obstore."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any

from obstore import exceptions, store

from ...schemas.errors import LoadError
from ...schemas.fleet.listing import FOLDER, VERSION_NAME, File, Listing
from .bucket_access import access_to
from .stores import CHUNK_BYTES, StoreError

_KINDS: dict[str, Any] = {"s3": store.S3Store, "gs": store.GCSStore, "as": store.AzureStore}
# Whoever asks tries again later, and should hear soon that the store is down.
_RETRIES = {"max_retries": 2, "retry_timeout": timedelta(seconds=10)}
# A large file may take any time, as long as it keeps coming.
_PATIENCE = {"connect_timeout": "5s", "read_timeout": "30s", "timeout": "24h"}
_REFUSALS = re.compile(r"\b(400 Bad Request|401 Unauthorized|403 Forbidden|404 Not Found)|redirect", re.IGNORECASE)


def _no_credentials() -> Any:
    """Takes the place of the library's last resort, which is the cloud's metadata address."""
    raise PermissionError("no credentials are set")


class Bucket:
    def __init__(self, url: str, environment: Mapping[str, str]) -> None:
        access = access_to(url, environment)
        self.place, self._is_unsigned = url.rstrip("/"), access.is_unsigned
        unsigned = {"skip_signature": True, "credential_provider": _no_credentials} if access.is_unsigned else {}
        client = {**_PATIENCE, "allow_http": access.allows_http}
        try:
            self._store = _KINDS[access.kind](
                access.bucket,
                prefix=access.prefix or None,
                client_options=client,
                retry_config=_RETRIES,
                **access.options,
                **unsigned,
            )
        except (exceptions.BaseError, ValueError, OSError) as error:
            raise LoadError(f"cannot use {url}: {_gist(error)}") from None

    @contextlib.contextmanager
    def _asking(self, what: str) -> Iterator[None]:
        try:
            yield
        except (exceptions.BaseError, ValueError, OSError) as error:
            # The library will not list a key with `..` or `//` in it, however often it is asked.
            is_refusal = isinstance(error, exceptions.InvalidPathError) or bool(_REFUSALS.search(str(error)))
            hint = " (no credentials are set, so the request was unsigned)" if is_refusal and self._is_unsigned else ""
            message = f"cannot read {self.place}/{what}: {_gist(error)}{hint}"
            raise StoreError(message, is_refusal=is_refusal) from None

    def folders(self) -> list[str]:
        with self._asking(""):
            return [path.rpartition("/")[2] for path in self._store.list_with_delimiter()["common_prefixes"]]

    def files(self, model: str) -> Listing:
        with self._asking(model):
            found = [entry for page in self._store.list(model, chunk_size=1000) for entry in page]
        files = {
            entry["path"][len(model) + 1 :]: File(entry["size"], f"object:{entry['e_tag'] or entry['last_modified']}")
            for entry in found
            if entry["path"].startswith(f"{model}/") and "/__pycache__/" not in entry["path"]
        }
        folders = {path[: slash.start()] for path in files for slash in re.finditer("/", path)}
        # Consoles mark a folder with an empty object, whose last slash the library drops.
        marks = {
            path for path, file in files.items() if not file.size and (path in folders or VERSION_NAME.fullmatch(path))
        }
        listing = {f"{path}/": FOLDER for path in folders | marks}
        return listing | {path: file for path, file in files.items() if path not in marks}

    def read(self, model: str, path: str, file: File) -> Iterator[bytes]:
        with self._asking(f"{model}/{path}"):
            result = self._store.get(f"{model}/{path}")
            # Azure quotes a tag in one kind of answer and not in the other.
            tag = result.meta["e_tag"]
            if result.meta["size"] != file.size or (tag and tag.strip('"') != file.tag[len("object:") :].strip('"')):
                raise StoreError(f"{self.place}/{model}/{path} changed while it was being fetched")
            yield from result.stream(min_chunk_size=CHUNK_BYTES)


def _gist(error: Exception) -> str:
    """The error's message, without the library's debug dump or a URL's query, which may hold a signature."""
    text = str(error).partition("Debug source:")[0]
    if code := re.search(r"<Code>(.*?)</Code>.*?<Message>(.*?)</Message>", text, re.DOTALL):
        text = f"{code[1]}: {code[2]}"
    return " ".join(re.sub(r"\?\S*", "", text).split())[:500]
