"""What is known of each model vendor's API, in one file for each vendor.

To add a vendor, write a module here with a `VENDOR`, and add the module's name to `NAMES`. The module needs
two things that `vendor.py` defines. A `Vendor` says what requests look like. A `VendorTally` finds the usage
in answers. A request counts as asking for a stream if its body has `"stream": true`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from comporta.vendors.model_request import is_upload as is_upload
    from comporta.vendors.model_request import read_model_request as read_model_request
    from comporta.vendors.vendor import Vendor

NAMES = ("openai", "anthropic")  # The vendors' modules. A policy's `settle` uses these names too.


def vendor_named(name: str) -> "Vendor":
    """A vendor's module is loaded only by a policy that names it."""
    vendor: Vendor = import_module(f"{__name__}.{name}").VENDOR
    return vendor


def __getattr__(name: str) -> object:
    """Loads the reader of requests on first use, since a policy that names no vendor never needs it."""
    if name not in ("is_upload", "read_model_request"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    function = globals()[name] = getattr(import_module(f"{__name__}.model_request"), name)
    return function
