import pytest

from tests.billing.shop import Shop


@pytest.fixture
def open_shop(clock, cleanup):
    def opened(store="memory://", **settings):
        shop = Shop(store, clock, **settings)
        cleanup.enter_context(shop.gate)
        return shop

    return opened
