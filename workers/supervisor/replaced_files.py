"""Tells when a repository no longer holds the files of a version that serves, so that no instance loads others as it.

A fingerprint of local files holds their times, which differ from host to host, and a model may write into its folder.
So a worker also remembers the files that it first saw of each version, and leaves out those that the model writes.
"""

from collections.abc import Set
from typing import NamedTuple

from ...runtime.logs import log
from ...runtime.storage.stores import StoreError
from ...schemas.errors import quoted
from ...schemas.fleet.catalog import DesiredState, ModelSpec
from ...schemas.fleet.listing import Listing, is_model_file, version_fingerprint, version_listing

_TRIAL_PAUSE_SECONDS, _REFUSAL_PAUSE_SECONDS = 0.25, 5.0


class FilesReplaced(StoreError):
    def __init__(self, reason: str, *, is_refusal: bool) -> None:
        """Unless it `is_refusal`, a change is under way, and requests wait for that."""
        super().__init__(reason, is_refusal=is_refusal)
        self.pause = _REFUSAL_PAUSE_SECONDS if is_refusal else _TRIAL_PAUSE_SECONDS


class FirstSeen(NamedTuple):
    files: Listing
    fingerprint: str


class KnownFiles:
    def __init__(self) -> None:
        self.desired = DesiredState()
        # Both by a version's digest.
        self.first_seen: dict[str, FirstSeen] = {}
        self.has_loaded: set[str] = set()

    def follows(self, spec: ModelSpec) -> bool:
        return self.desired.mode != "none" and bool(spec.fingerprints) and not spec.uploaded

    def note(self, spec: ModelSpec, version: int, files: Listing) -> FirstSeen:
        own = {path: file for path, file in version_listing(files, version).items() if is_model_file(path)}
        return self.first_seen.setdefault(spec.digest_for(version), FirstSeen(own, version_fingerprint(files, version)))

    def note_first_load(self, spec: ModelSpec, version: int, files: Listing) -> None:
        """Takes what has changed during a version's first load for the model's own writing."""
        first = self.note(spec, version, files)
        kept = {path: file for path, file in first.files.items() if files.get(path) == file}
        self.first_seen[spec.digest_for(version)] = first._replace(files=kept)

    def keep_only(self, digests: Set[str]) -> None:
        self.first_seen = {digest: seen for digest, seen in self.first_seen.copy().items() if digest in digests}
        self.has_loaded &= digests

    def check(self, spec: ModelSpec, version: int, files: Listing) -> None:
        """Raises FilesReplaced if a version serves, and these are not its files."""
        if not self.follows(spec):
            return
        first, own = self.note(spec, version, files), spec.fingerprint_for(version)
        serving, wanted = self.desired.serving.get(spec.name), self.desired.wanted.get(spec.name, spec)
        found = version_fingerprint(files, version)
        if found == own or not (serving and spec.digest_for(version) in serving.digests):
            return
        changed = [path for path, file in first.files.items() if files.get(path) != file]
        if self.desired.mode == "explicit":
            # A model may keep records in its folder as it serves. In poll mode those are changes like any other.
            changed = [
                p for p in changed if p.endswith(".py") or (p.startswith(f"{version}/") and not p.endswith(".log"))
            ]
        # Only an object's tag is the same from every host.
        is_in_bucket = found.startswith("object") and own.startswith("object")
        # A folder of the worker's own may be catching up with the scheduler's, unless that has changed too.
        is_comparable = first.fingerprint == own or wanted.fingerprint_for(version) != own
        if is_in_bucket or found == wanted.fingerprint_for(version) or (changed and is_comparable):
            raise self._explain(spec.name, changed)
        if changed:
            message = "the model's files have changed since it was loaded, and a new instance loads them"
            log.warning(message, model=spec.name, version=version)

    def _explain(self, model: str, changed: list[str]) -> FilesReplaced:
        if rejection := self.desired.rejections.get(model):
            reason = f"its files were replaced by ones that failed to load: {rejection.reason}"
            return FilesReplaced(reason, is_refusal=True)
        if model in self.desired.candidates or self.desired.mode == "poll":
            return FilesReplaced("its files have changed, and it waits for the change to load", is_refusal=False)
        which = f", such as {quoted(min(changed))}," if changed else ""
        return FilesReplaced(f"its files{which} have changed since it was loaded; load it again", is_refusal=True)
