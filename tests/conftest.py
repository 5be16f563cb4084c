"""Fixtures shared by all tests."""

import tarfile

import pytest

from fastml._kernels.core import simd
from tests.real_data import get_shared_path


@pytest.fixture(params=simd.list_instruction_sets())
def instruction_set(request):
    """Run the test once with each instruction set that the processor supports."""
    original_instruction_set = simd.get_instruction_set()
    simd.set_instruction_set(request.param)
    yield request.param
    simd.set_instruction_set(original_instruction_set)


@pytest.fixture(scope="session")
def digit_directories(tmp_path_factory):
    """The training and test directories of the 32 x 32 digit files."""
    directory = tmp_path_factory.mktemp("digits32")
    with tarfile.open(get_shared_path("images/digits32.tar.gz")) as archive:
        archive.extractall(directory, filter="data")
    return directory / "training_digits", directory / "test_digits"
