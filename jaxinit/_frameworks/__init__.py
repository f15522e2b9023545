"""One adapter for each kind of model. Nothing outside this folder knows Flax."""

import importlib
import sys

from jaxinit._frameworks.pytree import Model

# Each adapter's file, and the library without which there can be no such model.
_ADAPTERS = {"nnx": "flax.nnx", "linen": "flax.linen"}


def adapter_for(thing: object) -> type[Model]:
    """The adapter of a model, of a layer's class, or of what a constructor returned."""
    for name, library in _ADAPTERS.items():
        if library in sys.modules:
            adapter = importlib.import_module(f"{__name__}.{name}").adapter_for(thing)
            if adapter is not None:
                return adapter
    return Model
