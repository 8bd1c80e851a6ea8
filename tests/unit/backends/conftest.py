"""Fixtures for the tests of the back ends."""

from contextlib import closing

import pytest

from cil.runtime.backends import BACKENDS, open_backend
from cil.runtime.backends.base import UnsupportedBackendError
from cil.runtime.backends.cuda import is_gpu_present
from cil.runtime.errors import MissingExtraError
from cil.runtime.store.bundle import Bundle


@pytest.fixture
def bundle(artifacts_directory):
    """The shared bundle, opened. Its files are read-only."""
    return Bundle(artifacts_directory / "bundle")


def generate_cases():
    for name, backend_class in BACKENDS.items():
        if backend_class.uses_gpu:
            yield pytest.param((name, "fake"), id=f"{name}-fake")
            yield pytest.param((name, "gpu"), id=f"{name}-gpu", marks=pytest.mark.gpu)
        else:
            yield pytest.param((name, "cpu"), id=name)


@pytest.fixture(params=list(generate_cases()))
def backend(request, bundle):
    """Each back end, opened for `bundle`. A GPU back end runs once on the fakes, and once on any real GPU."""
    name, device = request.param
    if device == "fake":
        request.getfixturevalue("fake_gpu")
    elif device == "gpu" and not is_gpu_present():
        pytest.skip("there is no NVIDIA GPU")
    try:
        opened = open_backend(bundle, name)
    except (MissingExtraError, UnsupportedBackendError) as error:
        if device == "fake":
            raise
        pytest.skip(str(error))
    with closing(opened):
        yield opened
