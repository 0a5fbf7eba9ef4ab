"""Installed as `triton_python_backend_utils`, so that a model.py can be imported and tested with no server."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys


def _give_way_to_triton() -> None:
    """Inside Triton, loads Triton's own module, which its stub puts last on the path, behind this package."""
    for folder in reversed(sys.path):
        if os.path.isfile(path := os.path.join(folder, f"{__name__}.py")):
            loader = importlib.machinery.SourceFileLoader(__name__, path)
            spec = importlib.util.spec_from_file_location(__name__, path, loader=loader)
            assert spec
            sys.modules[__name__] = importlib.util.module_from_spec(spec)
            loader.exec_module(sys.modules[__name__])
            return
    raise ImportError(f"this is Triton's stub, but Triton's own {__name__}.py is not on sys.path")


if "c_python_backend_utils" in sys.builtin_module_names:
    _give_way_to_triton()
else:
    sys.modules[__name__] = importlib.import_module("inferfleet.workers.backends.pb_utils")
