import pytest

from tests.models.layers import MAKERS


@pytest.fixture(params=MAKERS)
def make(request):
    return MAKERS[request.param]
