"""Where a worker's instances find their model's files: in the repository itself, or in a copy."""

import contextlib
import threading
from collections.abc import Iterable, Set
from pathlib import Path

from ...runtime.logs import log
from ...runtime.nats.bus import Bus
from ...runtime.process import StartError, spawn
from ...runtime.storage.copies import Copies
from ...runtime.storage.folders import require_cache_outside
from ...runtime.storage.named import HubName, NamedFunction, open_named
from ...runtime.storage.opening import open_stores
from ...runtime.storage.stores import Folder, Store, StoreError, in_thread
from ...runtime.storage.uploads import Uploaded
from ...schemas.config.hub import commit_of
from ...schemas.errors import LoadError
from ...schemas.fleet.catalog import DesiredState, ModelSpec
from ...schemas.fleet.listing import Listing, files_of_version, version_fingerprint
from .replaced_files import KnownFiles


class Sources:
    def __init__(self, bus: Bus, repositories: list[str], named: list[str], cache: Path | None) -> None:
        """With a `cache`, models in local folders are copied too."""
        require_cache_outside(cache, repositories)
        self._bus, self._stores, self._copies_all = bus, open_stores(repositories), cache is not None
        self._folders = [store for store in self._stores if isinstance(store, Folder)]
        self._named = {model.name: model for model in open_named(named)}
        self._copies = Copies(cache, f"{bus.names.namespace}-worker")
        self._known = KnownFiles()
        # By a version's digest, the fingerprint of what was copied for it.
        self._copied: dict[str, str] = {}
        self._is_copying = self._copies_all or len(self._folders) < len(self._stores)
        if self._is_copying:
            self._copies.open()

    def in_place(self, model: str) -> str:
        """A model's folder in a local repository. Empty where it has to be fetched."""
        if named := self._named.get(model):
            return named.folder
        found = [store.root / model for store in self._folders if (store.root / model).is_dir()]
        if self._folders and not self._is_copying:
            # Its instance says what is missing.
            return str(found[0] if found else self._folders[0].root / model)
        return str(found[0]) if found and not self._copies_all else ""

    def bytes_in(self, folder: str, model: str, version: int) -> int:
        """The size of a version's files. Raises StoreError."""
        if isinstance(self._named.get(model), NamedFunction):
            # Its folder is a whole project, or a home.
            return 0
        files = files_of_version(Folder(Path(folder).parent).files(Path(folder).name), version)
        return sum(file.size for path, file in files.items() if not path.startswith("."))

    def follow(self, desired: DesiredState, digests: Set[str]) -> None:
        """Lists the local files of the new ones among these versions, which may sleep until they are overwritten."""
        self._known.desired = desired
        self._known.keep_only(digests)
        unseen = digests - self._known.first_seen.keys()
        specs = [spec for spec in desired.specs() if self._known.follows(spec) and not unseen.isdisjoint(spec.digests)]

        def note_all(_: object) -> None:
            for spec in {spec.digest: spec for spec in specs}.values():
                for version in spec.versions if (files := self._local_files(spec.name)) else ():
                    self._known.note(spec, version, files)

        if specs and (self._folders or self._named):
            spawn(in_thread(note_all), is_vital=False)

    def _local_files(self, model: str) -> Listing:
        """Empty if they cannot be listed. An instance then says what is wrong."""
        stores = [self._named[model]] if model in self._named else self._folders
        with contextlib.suppress(StoreError):
            return next(filter(None, (store.files(model) for store in stores if not isinstance(store, HubName))), {})
        return {}

    async def _list_in_place(self, spec: ModelSpec) -> Listing:
        if not (self._known.follows(spec) and self.in_place(spec.name)):
            return {}
        try:
            return await in_thread(lambda _: self._local_files(spec.name))
        except RuntimeError:
            # The worker is out of threads.
            return self._local_files(spec.name)

    async def check_in_place(self, spec: ModelSpec, version: int) -> None:
        """Raises FilesReplaced if an instance would load other files than its version's."""
        if files := await self._list_in_place(spec):
            self._known.check(spec, version, files)

    async def note_load(self, spec: ModelSpec, version: int) -> None:
        if (digest := spec.digest_for(version)) not in self._known.has_loaded:
            self._known.has_loaded.add(digest)
            if files := await self._list_in_place(spec):
                self._known.note_first_load(spec, version, files)

    async def fetch(self, spec: ModelSpec, version: int, must_match: bool) -> str:
        """Copies a version's files here. Raises StoreError where trying again may help, and otherwise LoadError."""
        if isinstance(named := self._named.get(spec.name), HubName) and (commit := commit_of(spec.config)):
            log.info("getting a model's files from the hub or its cache", model=spec.name, commit=commit)
            return str(await in_thread(lambda _: named.download(commit)))
        try:
            self._copies.open()
        except StartError as error:
            raise LoadError(str(error)) from None
        stores: list[Store] = [Uploaded(self._bus, spec.uploaded)] if spec.uploaded else self._stores
        return str(await in_thread(lambda stop: self._fetch(stores, spec, version, must_match, stop)))

    def _fetch(
        self, stores: list[Store], spec: ModelSpec, version: int, must_match: bool, stop: threading.Event
    ) -> Path:
        digest, wanted = spec.digest_for(version), spec.fingerprint_for(version)
        if wanted and (folder := self._copies.find(f"{digest}-{wanted}", spec.name)):
            return folder
        # A folder of the worker's own has another fingerprint than the scheduler's.
        if (own := self._copied.get(digest)) and (folder := self._copies.find(f"{digest}-{own}", spec.name)):
            return folder
        trouble: StoreError | None = None
        for store in stores:
            try:
                files = store.files(spec.name)
            except StoreError as error:
                trouble = error
                continue
            if files:
                found = version_fingerprint(files, version)
                self._known.check(spec, version, files)
                self._compare(spec, wanted, found, must_match)
                self._copied[digest] = found if self._known.follows(spec) else ""
                return self._copies.make(f"{digest}-{found}", store, spec.name, files_of_version(files, version), stop)
        raise trouble or LoadError(f"no repository of this worker has a model '{spec.name}', nor does its --model")

    @staticmethod
    def _compare(spec: ModelSpec, wanted: str, found: str, must_match: bool) -> None:
        # Only an object's tag is the same from every host.
        if wanted != found and wanted.startswith("object") and found.startswith("object"):
            if must_match:
                raise LoadError(f"the files of model '{spec.name}' changed while it was being loaded")
            log.warning(
                "the model's files have changed since it was loaded, and this worker loads them", model=spec.name
            )

    def keep_only(self, digests: Set[str], folders: Iterable[str]) -> None:
        """Keeps the copies of these versions, asleep or not, and these folders."""
        self._copied = {digest: found for digest, found in self._copied.copy().items() if digest in digests}
        self._copies.keep_only((Path(folder) for folder in folders if folder), digests)
