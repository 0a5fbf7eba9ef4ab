"""Whether real Triton may be installed and run."""

import os
import platform
import sys

import pytest

SKIP_WITHOUT_TRITON = pytest.mark.skipif(
    not os.environ.get("WITH_TRITON")
    or (sys.version_info[:2], sys.platform, platform.machine()) != ((3, 11), "linux", "x86_64"),
    reason="needs WITH_TRITON=1, and Python 3.11 on x86-64 Linux",
)
