import shutil

import pytest
import servers

from support.ports import free_port
from support.processes import Cluster
from support.triton import SKIP_WITHOUT_TRITON

from .repository import write_repository

pytest.register_assert_rewrite("differential.callers")

from .callers import LIBRARIES, Caller, Pair  # noqa: E402

FLAGS = ("--model-control-mode=explicit", "--load-model=*", "--exit-on-error=true", "--strict-readiness=false")
FLAGS += ("--cache-config=local,size=1048576",)


@pytest.fixture(scope="package")
def ports(tmp_path_factory):
    """Of Triton and of inferfleet: HTTP, gRPC and metrics."""
    if SKIP_WITHOUT_TRITON.args[0]:
        pytest.skip(SKIP_WITHOUT_TRITON.kwargs["reason"])
    with Cluster(tmp_path_factory.mktemp("differential")) as fleet:
        write_repository(fleet.repository)
        copy = shutil.copytree(fleet.repository, fleet.folder / "copy")
        with servers.triton(copy, *FLAGS, free_port=free_port) as triton:
            theirs = (int(triton.url.rpartition(":")[2]), triton.grpc_port, triton.metrics_port)
            fleet.up(*FLAGS, "--grpc-port", fleet.grpc_port, "--allow-client-shm=true")
            yield theirs, (fleet.http_port, fleet.grpc_port, fleet.metrics_port)


def pair_fixture(*protocols):
    @pytest.fixture(params=protocols)
    def pair(request, ports):
        return Pair(*(Caller(request.param, *side) for side in ports))

    return pair


over_any = pair_fixture(*LIBRARIES)
over_both = pair_fixture("http", "grpc")
over_http = pair_fixture("http")
over_grpc = pair_fixture("grpc")
over_streams = pair_fixture("grpc", "grpc.aio")
