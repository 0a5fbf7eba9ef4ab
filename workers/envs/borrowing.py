"""Run as a script by a model's own Python, which lacks inferfleet: it borrows that, and what it needs, from the worker.

The worker's packages come last on the path, so the environment's own win.
"""

import importlib.machinery
import importlib.util
import json
import os
import runpy
import site
import sys
from pathlib import Path


def main() -> None:
    own_folders, borrowed_folders = json.loads(sys.argv.pop(1))
    for folder in own_folders:
        site.addsitedir(folder)
    sys.path += [folder for folder in borrowed_folders if folder not in sys.path]
    # In a checkout as in a wheel, the packages are the folders beside `workers`.
    spec = importlib.machinery.ModuleSpec("inferfleet", None, is_package=True)
    spec.submodule_search_locations = [str(Path(__file__).parents[2])]
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        importlib.import_module("inferfleet.workers.instance.process")
    except Exception as error:
        reason = (
            f"EXECUTION_ENV_PATH: inferfleet cannot run on this environment's packages ({type(error).__name__}: "
            f"{error}). Upgrade the package at fault there, or remove it so that the worker's is used"
        )
        os.write(int(sys.argv[2]), json.dumps({"error": reason}).encode() + b"\n")
        raise
    runpy.run_module("inferfleet.workers", run_name="__main__")


if __name__ == "__main__":
    main()
