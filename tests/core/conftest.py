import pytest

from tests.core.gates import Gate


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path)
