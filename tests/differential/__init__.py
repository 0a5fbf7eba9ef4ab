"""The same calls to real Triton and to inferfleet, on one repository. WITH_TRITON=1 allows the 330 MB install."""
