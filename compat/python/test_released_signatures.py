"""Every call that the released `fp8_torch` took still binds in the same way."""

import json

import pytest

from python_api import LISTING, describe

RELEASED = json.loads(LISTING.read_text())


@pytest.mark.parametrize("name", RELEASED)
def test_signature_is_compatible(name):
    today = describe().get(name)
    assert today is not None, f"fp8_torch.{name} is gone"
    lost = set(RELEASED[name]["allows"]) - set(today["allows"])
    assert not lost, f"fp8_torch.{name} no longer allows {sorted(lost)}"
    added = set(today["requires"]) - set(RELEASED[name]["requires"])
    assert not added, f"fp8_torch.{name} now requires {sorted(added)}"
