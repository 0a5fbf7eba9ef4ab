"""Where a worker's instances find their model's files: in the repository itself, or in a copy."""

import threading
from collections.abc import Iterable
from pathlib import Path

from ..runtime.copies import Copies
from ..runtime.logs import log
from ..runtime.stores import Folder, StoreError, in_thread, open_stores
from ..schemas.catalog import ModelSpec
from ..schemas.errors import LoadError
from ..schemas.listing import Listing, files_of_version, version_fingerprint


class Sources:
    def __init__(self, repositories: list[str], cache: Path | None, namespace: str) -> None:
        """With a `cache`, models in local folders are copied too."""
        self._stores, self._copies_all = open_stores(repositories), cache is not None
        self._folders = [store for store in self._stores if isinstance(store, Folder)]
        is_copying = self._copies_all or len(self._folders) < len(self._stores)
        self._copies = Copies(cache, f"{namespace}-worker") if is_copying else None

    def in_place(self, model: str) -> str:
        """Empty where it has to be fetched."""
        found = [store.root / model for store in self._folders if (store.root / model).is_dir()]
        if self._copies is None:
            # Its instance says what is missing.
            return str(found[0] if found else self._folders[0].root / model)
        return str(found[0]) if found and not self._copies_all else ""

    async def fingerprint_in_place(self, model: str, version: int) -> str:
        try:
            files = await in_thread(lambda _: Folder(Path(self.in_place(model)).parent).files(model))
        except StoreError:
            return "unreadable"
        return version_fingerprint(files, version)

    async def fetch(self, spec: ModelSpec, version: int, must_match: bool) -> str:
        """Raises StoreError where trying again may help, and otherwise LoadError."""
        return str(await in_thread(lambda stop: self._fetch(spec, version, must_match, stop)))

    def _fetch(self, spec: ModelSpec, version: int, must_match: bool, stop: threading.Event) -> Path:
        assert self._copies
        digest, wanted = spec.digest_for(version), spec.fingerprint_for(version)
        if wanted and (folder := self._copies.find(f"{digest}-{wanted}", spec.name)):
            return folder
        trouble: StoreError | None = None
        for store in self._stores:
            try:
                files = store.files(spec.name)
            except StoreError as error:
                trouble = error
                continue
            if files:
                found = version_fingerprint(files, version)
                self._compare(spec, wanted, found, must_match)
                needed: Listing = files_of_version(files, version)
                return self._copies.make(f"{digest}-{found}", store, spec.name, needed, stop)
        raise trouble or LoadError(f"no repository of this worker has a model '{spec.name}'")

    @staticmethod
    def _compare(spec: ModelSpec, wanted: str, found: str, must_match: bool) -> None:
        # Only an object's tag is the same from every host.
        if wanted != found and wanted.startswith("object") and found.startswith("object"):
            if must_match:
                raise LoadError(f"the files of model '{spec.name}' changed while it was being loaded")
            log.warning(
                "the model's files have changed since it was loaded, and this worker loads them", model=spec.name
            )

    def keep_only(self, folders: Iterable[str]) -> None:
        if self._copies:
            self._copies.keep_only(Path(folder) for folder in folders if folder)
