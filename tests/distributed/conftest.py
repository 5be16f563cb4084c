import pytest

from tests.distributed.clusters import start_local_client


@pytest.fixture(scope="package", autouse=True)
def client():
    with start_local_client() as client:
        yield client
