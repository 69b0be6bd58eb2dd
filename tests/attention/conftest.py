import pytest
from support.attention import flex_anywhere


@pytest.fixture
def unfused_flex():
    with flex_anywhere():
        yield
