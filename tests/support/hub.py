"""Gives the product a hub on loopback."""

import contextlib

from loopback_hub import running, variables_for

REPOSITORY = "someone/model"


@contextlib.contextmanager
def serving(folder, product):
    """Meanwhile it is the only hub that the product knows."""
    with running(folder) as hub:
        product.env = variables_for(hub, product.env, product.folder / "hub")
        yield hub
