"""Reads Triton model repositories into the wanted set of models. Every call blocks."""

import dataclasses
import threading
from collections.abc import Sequence
from pathlib import Path

from ...runtime.logs import log
from ...runtime.process import StartError
from ...runtime.storage.copies import Copies
from ...runtime.storage.folders import require_cache_outside
from ...runtime.storage.named import HubFolder, HubName
from ...runtime.storage.opening import open_stores
from ...runtime.storage.stores import Folder, Store, StoreError
from ...schemas.config.rules import ignored_fields
from ...schemas.errors import ConfigError, LoadError
from ...schemas.fleet.catalog import ModelSpec, digest_of
from ...schemas.fleet.listing import Listing, fingerprint, version_fingerprint
from ...schemas.wire.names import MAX_ESCAPED_NAME, escape
from .checksums import verify_checksums
from .choices import NO_CHOICES, Choices
from .model_folder import read_model

NOT_MODELS = ("__pycache__", "__MACOSX", "lost+found", "$RECYCLE.BIN", "System Volume Information")
# Triton's words.
_DUPLICATE = "model appears in two or more repositories"
# A scheduler reads configurations and labels. Of weights it needs only the names.
_LARGEST_FETCHED = 4 << 20
_ABSENT, _UNREADABLE = "absent", "unreadable"


def log_problems(spec: ModelSpec) -> None:
    if spec.error:
        log.error("model failed to load", model=spec.name, reason=spec.error)
    elif ignored := list(ignored_fields(spec.config)):
        log.warning("these fields have no effect", model=spec.name, fields=ignored)


def is_model_name(name: str) -> bool:
    return len(escape(name)) <= MAX_ESCAPED_NAME and name.isprintable()


class Repositories:
    def __init__(
        self,
        places: list[str],
        cache: Path | None,
        namespace: str,
        default_timeout: float,
        *,
        follows_files: bool,
        choices: Choices = NO_CHOICES,
        named: Sequence[Store] = (),
    ) -> None:
        """Unless it `follows_files`, only a folder's configuration and versions tell one reading from another."""
        require_cache_outside(cache, places)
        self._stores = [*open_stores(places), *named]
        self._default_timeout, self._follows_files = default_timeout, follows_files
        self._choices = choices
        self._copies = Copies(cache, f"{namespace}-scheduler")
        if not all(isinstance(store, Folder) for store in self._stores):
            self._copies.open()
        self._copy_of: dict[str, Path] = {}
        # What each store held when it last answered.
        self._folders: dict[Store, set[str]] = {store: set() for store in self._stores}
        self.outages: dict[Store, StoreError] = {}
        self._specs: dict[str, ModelSpec] = {}
        # How each model looked when it was read, and how one that has changed since looked the last time.
        self._looks: dict[str, str] = {}
        self.unsettled: dict[str, str] = {}

    @property
    def names(self) -> list[str]:
        return sorted(filter(is_model_name, set[str]().union(*self._folders.values())))

    def list_models(self) -> None:
        """Lists each store's models. A store that does not answer is taken to hold what it held."""
        for store in self._stores:
            try:
                found = {name for name in store.folders() if not name.startswith(".") and name not in NOT_MODELS}
            except StoreError as error:
                if store not in self.outages:
                    log.error("cannot read a repository; what is loaded keeps serving", reason=str(error))
                self.outages[store] = error
                continue
            if self.outages.pop(store, None):
                log.info("a repository can be read again", repository=store.place)
            for name in found - self._folders[store]:
                if not is_model_name(name):
                    log.error("a model's name must be printable, and short once escaped", folder=ascii(name))
            self._folders[store] = found
        for name in self._copy_of.keys() - self.names:
            del self._copy_of[name]
        self._drop_old_copies()

    def require_all(self) -> None:
        self.list_models()
        for error in self.outages.values():
            raise error
        for store in self._stores:
            if not self._folders[store]:
                log.warning("a repository holds no model; check its path", repository=store.place)

    def read_all(self, stop: threading.Event) -> dict[str, ModelSpec]:
        """Reads every model. Raises StoreError unless every store answers."""
        self.require_all()
        for name in self.names:
            self._looks[name], files = self._look_at(name)
            self._specs[name] = self._read(name, files, "", stop)
        wanted = f"/configs/{self._choices.model_config_name}.pbtxt"
        if self._choices.model_config_name and not any(s.config_file.endswith(wanted) for s in self._specs.values()):
            log.warning("no model has the file that --model-config-name names, so each has its config.pbtxt")
        return dict(self._specs)

    def poll(self, stop: threading.Event) -> dict[str, ModelSpec]:
        """Reads the models again. A change counts once two polls agree, so that a copy in progress is left alone."""
        self.list_models()
        earlier, self.unsettled = self.unsettled, {}
        for name in sorted({*self.names, *self._specs}):
            if any(store in self.outages for store in self._stores_of(name)):
                continue
            look = _UNREADABLE
            try:
                look, files = self._look_at(name)
                if look != self._looks.get(name) and look != earlier.get(name):
                    self.unsettled[name] = look
                elif look == _ABSENT:
                    del self._specs[name], self._looks[name]
                elif look != self._looks.get(name):
                    self._specs[name], self._looks[name] = self._read(name, files, "", stop), look
            except StoreError as error:
                if name not in earlier:
                    self.unsettled[name] = look
                elif self._looks.get(name) != _UNREADABLE:
                    self._specs[name], self._looks[name] = self._failed(name, str(error)), _UNREADABLE
        return dict(sorted(self._specs.items()))

    def read(self, name: str, override: str, stop: threading.Event) -> ModelSpec | None:
        """Reads one model, after `list_models`. None if no repository has it. Raises StoreError."""
        stores = self._stores_of(name)
        for store in self.outages.keys() & (stores or self._stores):
            raise self.outages[store]
        return self._read(name, self._look_at(name)[1], override, stop) if stores else None

    def read_uploaded(self, name: str, store: Store, override: str, stop: threading.Event) -> ModelSpec:
        try:
            self._copies.open()
        except StartError as error:
            return self._failed(name, str(error))
        spec = self._read_from(store, name, store.files(name), override, stop)
        self._copy_of.pop(name, None)
        self._drop_old_copies()
        return spec

    def _stores_of(self, name: str) -> list[Store]:
        return [store for store in self._stores if name in self._folders[store] and is_model_name(name)]

    def _look_at(self, name: str) -> tuple[str, Listing]:
        stores = self._stores_of(name)
        if len(stores) != 1:
            return _DUPLICATE if stores else _ABSENT, {}
        if isinstance(stores[0], Folder) and not self._follows_files:
            return "", {}
        try:
            files = stores[0].files(name)
        except StoreError as error:
            if not error.is_refusal:
                raise
            return _UNREADABLE, {}
        return fingerprint(files), files

    def _read(self, name: str, files: Listing, override: str, stop: threading.Event) -> ModelSpec:
        store, *others = self._stores_of(name)
        if others:
            # Only in the log, since clients compare the whole reason.
            log.error("a model is in several repositories", model=name, places=[s.place for s in (store, *others)])
            return self._failed(name, _DUPLICATE)
        if override and isinstance(store, HubName | HubFolder):
            return self._failed(name, "its configuration comes from --model; to write one, put it in a repository")
        return self._read_from(store, name, files, override, stop)

    def _read_from(self, store: Store, name: str, files: Listing, override: str, stop: threading.Event) -> ModelSpec:
        try:
            folder = store.root / name if isinstance(store, Folder) else self._copy(store, name, files, stop)
        except LoadError as error:
            return self._failed(name, str(error))
        spec = read_model(folder, self._default_timeout, override.encode() or None, self._choices, name)
        try:
            # From the store, since a scheduler's copy has no weights.
            verify_checksums(spec.config, store, name, stop)
        except LoadError as error:
            spec = self._failed(name, spec.locate(error) if isinstance(error, ConfigError) else str(error))

        def as_given(text: str) -> str:
            text = text.replace(str(folder / "config.pbtxt"), "the config parameter") if override else text
            return text.replace(str(folder), f"{store.place}/{name}")

        return dataclasses.replace(
            spec,
            error=as_given(spec.error),
            config_file=as_given(spec.config_file),
            fingerprints=[version_fingerprint(files, version) for version in spec.versions if files],
            override=override,
        )

    def _copy(self, store: Store, name: str, files: Listing, stop: threading.Event) -> Path:
        try:
            key = digest_of([name, fingerprint(files := files or store.files(name))])
            self._copy_of[name] = self._copies.make(key, store, name, files, stop, _LARGEST_FETCHED)
        except StoreError as error:
            raise LoadError(str(error)) if error.is_refusal else error from None
        return self._copy_of[name]

    def _drop_old_copies(self) -> None:
        # Those of an earlier run are kept until they have been used.
        if self._copies.has_made_any:
            self._copies.keep_only(self._copy_of.values())

    def _failed(self, name: str, error: str) -> ModelSpec:
        return ModelSpec(name, error=error, default_timeout=self._default_timeout)
