"""A simulated full disk that also affects writes from native code."""

from contextlib import contextmanager

import pytest


@contextmanager
def limit_file_size(byte_count):
    """Writes past `byte_count` fail with EFBIG, which takes the same path through each library as ENOSPC."""
    resource = pytest.importorskip("resource")
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, previous_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)
