"""The flags that complete configurations: `--model-config-name`, `--backend-config` and `--backend-directory`.

No message repeats a setting's value, since it may be a secret.
"""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from ...runtime.process import StartError
from ...runtime.settings import USUAL_BACKENDS
from ...schemas.config.formats import FORMATS
from ...schemas.errors import quoted

_SIZE, _AUTO_COMPLETE = "default-max-batch-size", "auto-complete-config"
_SETTING = re.compile(r"(?:([^,=]+),)?([^,=]+)=(.+)")
_TRUE, _FALSE = ("true", "1", "on"), ("false", "0", "off")
# These backends have a default size of their own, or the model's.
_OWN_SIZE = ("python", "tensorrt", "fil")
# Settings that cannot change an answer, each with its backend.
_NO_EFFECT_BECAUSE = {
    "each instance is a process with its own threads; set the model's parameter of that name": "onnxruntime,"
    "enable-global-threadpool onnxruntime,intra_op_thread_count onnxruntime,inter_op_thread_count",
    "a Python model runs in its instance's own process": "python,shm-default-byte-size python,shm-growth-byte-size "
    "python,shm-region-prefix-name python,shm_message_queue_size python,stub-timeout-seconds python,thread-pool-size",
    "TensorFlow takes memory as it needs it, and runs an operation on a device that it has": "tensorflow,"
    "gpu-memory-fraction tensorflow,allow-soft-placement",
    "TensorRT's batches are always gathered and run in one way": "tensorrt,coalesce-request-input "
    "tensorrt,execution-policy",
    "CUDA_VISIBLE_DEVICES chooses the GPUs": ",min-compute-capability",
}
_NO_EFFECT = {name: why for why, names in _NO_EFFECT_BECAUSE.items() for name in names.split()}
# Settings that are honoured with these values only.
_FIXED = {
    "tensorflow,version": (("2",), "only TensorFlow 2 is run"),
    "tensorrt,version-compatible": (_TRUE, "a plan is always allowed to bring its own runtime"),
}


@dataclass(frozen=True)
class Choices:
    model_config_name: str = ""
    backend_config: list[str] = field(default_factory=list)
    backend_directory: str = USUAL_BACKENDS

    def check(self) -> list[str]:
        """Returns a warning for each setting that has no effect. Raises StartError for one that is refused."""
        if "/" in (name := self.model_config_name) or not name.isprintable():
            raise StartError("--model-config-name: must be the name of a file in configs/, without .pbtxt")
        return [warning for text in self.backend_config if (warning := check_setting(text))]

    def config_file(self, folder: Path) -> Path:
        """A model's configuration file. As in Triton, one without the named configuration has its config.pbtxt."""
        named = folder / "configs" / f"{self.model_config_name}.pbtxt"
        return named if self.model_config_name and os.path.lexists(named) else folder / "config.pbtxt"

    def python_backend(self, backend: str, runtime: str) -> Path | None:
        """The model.py that runs a backend's models, if one does.

        As in Triton, a built-in backend goes first unless `runtime` asks otherwise. Triton's own vLLM backend is such
        a file, and ours replaces it only in the usual place, where nobody has chosen it.
        """
        if backend == "vllm":
            is_wanted = Path(self.backend_directory) != Path(USUAL_BACKENDS)
        else:
            is_wanted = backend not in FORMATS or (runtime == "model.py" and backend != "python")
        file = Path(self.backend_directory, backend, "model.py")
        is_one_name = backend not in ("", ".", "..") and "/" not in backend
        return file if is_wanted and is_one_name and os.path.isfile(file) else None

    def default_batch_size(self, backend: str) -> str | None:
        return None if backend in _OWN_SIZE else self._value(backend, _SIZE)

    def auto_completes(self, backend: str) -> bool:
        return (self._value(backend, _AUTO_COMPLETE) or "true").lower() in _TRUE

    def _value(self, backend: str, name: str) -> str | None:
        """Looks a setting up. A backend's own wins over one for all, and a later one over an earlier."""
        values = {(owner, key): value for owner, key, value in map(_split, self.backend_config)}
        return values.get((backend, name), values.get(("", name)))


def check_setting(text: str) -> str:
    """The warning for a `--backend-config` that has no effect. Raises StartError for one that is refused."""
    backend, name, value = _split(text)
    key = f"{backend},{name}"
    shown = quoted(key.lstrip(","))
    # A setting for all backends is meant for whichever knows it.
    known = key if backend else next((k for k in (*_NO_EFFECT, *_FIXED) if k.endswith(key)), key)
    if why := _NO_EFFECT.get(known):
        return f"--backend-config has no effect for {shown}: {why}"
    if name == _SIZE and backend in _OWN_SIZE:
        return f"--backend-config has no effect for {shown}: as in Triton, that backend does not read it"
    if name == _SIZE:
        problem = "" if re.fullmatch("[0-9]{1,9}", value) else "must be a whole number"
    elif name == _AUTO_COMPLETE:
        problem = "" if value.lower() in (*_TRUE, *_FALSE) else "must be true or false"
    elif known in _FIXED:
        allowed, why = _FIXED[known]
        problem = "" if value.lower() in allowed else f"must be {allowed[0]}: {why}"
    else:
        problem = "is not supported, and ignoring it could change what models answer"
    if problem:
        raise StartError(f"--backend-config: {shown} {problem}")
    return ""


def _split(text: str) -> tuple[str, str, str]:
    if not (match := _SETTING.fullmatch(text)):
        raise StartError("--backend-config: must be BACKEND,NAME=VALUE, or NAME=VALUE for every backend")
    return match[1] or "", match[2], match[3]


NO_CHOICES = Choices()
