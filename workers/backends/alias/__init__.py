"""Installed as `triton_python_backend_utils`, so that a model.py can be imported and tested with no server."""

import importlib
import sys

sys.modules[__name__] = importlib.import_module("inferfleet.workers.backends.pb_utils")
