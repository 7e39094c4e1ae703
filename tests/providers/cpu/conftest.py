import pytest

from tests.support.cpu.compiled import ALL_LANES


@pytest.fixture(params=ALL_LANES, ids="{} lanes".format)
def lanes(request):
    return request.param
