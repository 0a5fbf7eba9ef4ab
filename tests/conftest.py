import gc
import os
import signal
import sys
from pathlib import Path

import hypothesis
import pytest

from support.processes import Cluster

# The frameworks are installed without bytecode, so each process would otherwise compile them again.
sys.dont_write_bytecode = False
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# OpenBLAS's idle threads would otherwise spin for 0.1 s in each process that imports numpy.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
# The default follows the machine's cores, and a test's result must not. Set it to run the tests against several.
os.environ.setdefault("INFERFLEET_GATEWAY_PROCESSES", "1")
# A shell's background job ignores Ctrl-C, and nohup a hang-up. So would every command that a test sends them to,
# since a child inherits what is ignored. It does not inherit a handler.
for number in (signal.SIGINT, signal.SIGHUP):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
hypothesis.settings.load_profile("seeded")

# What `make test` leaves to `make test-all`: these need more than requirements-dev.txt, or take long.
BEYOND_CORE = {
    *("backends/test_all_backends.py", "backends/test_fil.py", "backends/test_openvino.py"),
    *("backends/test_pytorch.py", "backends/test_tensorflow.py", "differential", "gpu", "llm", "packaging"),
    *("commands/test_doctor.py", "commands/test_doctor_alone.py"),
    *("faults/test_broker_limits.py", "faults/test_broker_storage.py"),
    *("faults/test_chaos.py", "faults/test_sequence_faults.py"),
    *("fleet/test_autoscaling.py", "fleet/test_object_storage.py"),
    *("observability/status/test_ui.py", "observability/status/test_ui_reading.py"),
    *("observability/status/test_playground.py", "hub"),
}
FRAMEWORKS = {"openvino", "tensorflow", "torch", "transformers"}

# Files that import the same large libraries run in one process.
TOGETHER = {
    "transformers": "test_generation test_llm_engine test_llm_exact test_llm_loading test_llm_sampling "
    "test_llm_chat test_llm_decode test_llm_options test_llm_structure test_openai_api test_openai_tools test_orphans",
    "frameworks": "test_all_backends test_fil test_openvino test_pytorch test_tensorflow",
}
GROUPS = {name: group for group, names in TOGETHER.items() for name in names.split()}
LONGEST_FIRST = ["transformers", "test_chaos", "test_sequence_faults", "test_broker_faults", "differential"]
LONGEST_FIRST += [
    "test_sources",
    "test_encoders",
    "test_transcription",
    "test_autoscaling",
    "test_doctor",
    "test_crashes",
    "frameworks",
    "test_install",
    "test_roles",
    "test_up",
]
LONGEST_FIRST += ["test_loading", "test_examples", "test_framework_examples", "test_mixed_fleet", "test_polling"]

# These start many roles, and test what comes after the start. See support/forking.py.
FORKED_ROLES = {"test_sequence_faults", "test_broker_faults", "test_autoscaling", "test_crashes", "test_stream_faults"}
FORKED_ROLES |= {"test_kubernetes", "test_response_cache_changes", "test_roles", "test_loading", "test_chaos"}
FORKED_ROLES |= {"test_broker_limits", "test_broker_storage"}


def pytest_addoption(parser):
    parser.addoption("--core", action="store_true", help="leave out the slow tests and those that need a framework")


def pytest_ignore_collect(collection_path, config):
    here = Path(__file__).parent
    return (config.getoption("core") and collection_path in {here / name for name in BEYOND_CORE}) or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a fleet stay in one process, and the longest start first so that none ends alone."""

    def group_of(item):
        folder = item.path.parent.name
        return (
            folder if folder in ("deferred", "differential", "status") else GROUPS.get(item.path.stem, item.path.stem)
        )

    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item)))
    items.sort(
        key=lambda item: (
            LONGEST_FIRST.index(g) if (g := group_of(item)) in LONGEST_FIRST else 99,
            "unit" in item.path.parts,
        )
    )


def pytest_collection_finish(session):
    if session.config.getoption("core") and (imported := FRAMEWORKS & sys.modules.keys()):
        raise pytest.UsageError(f"a test imports {sorted(imported)}: use `make test-all`, or list it in BEYOND_CORE")
    # Spares each later garbage collection a walk through everything that was imported.
    gc.freeze()


@pytest.fixture
def cluster(tmp_path, request):
    with Cluster(tmp_path, forks_roles=request.path.stem in FORKED_ROLES) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster
