import pytest

from tests.lab.forking import forked_launches


@pytest.fixture
def forked():
    with forked_launches():
        yield
