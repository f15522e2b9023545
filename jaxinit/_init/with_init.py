"""`with_init`: a layer class that initializes itself by a scheme."""

import copyreg
import functools
import weakref
from collections.abc import Hashable
from typing import Any, TypeVar, cast

from jaxinit._frameworks import adapter_for
from jaxinit._frameworks.known import OWN_SCHEME
from jaxinit._init.layer_scheme import LayerScheme
from jaxinit._rules.rules import Scheme, Step, as_steps

_Layer = TypeVar("_Layer", bound=type)
# Two modules are equal only if their classes are the same. A class is kept while it is in use.
_CLASSES = weakref.WeakValueDictionary[Hashable, type]()


def with_init(layer: _Layer, scheme: Scheme) -> _Layer:
    """Return a linen or nnx layer class whose parameters start as a scheme says.

    It has the layer's name, arguments and parameter paths, so checkpoints load either way. Where
    the scheme matches, it wins over the layer's own `kernel_init` and `bias_init`.

    Args:
        layer: The class.
        scheme: A name such as BigDL's "Xavier", a `Rule`, a preset, or a list of these.

    Returns:
        A subclass of the layer.

    Examples:
        >>> import flax.linen as nn
        >>> PReLU = jaxinit.with_init(nn.PReLU, "Default")
        >>> float(PReLU().init(jax.random.key(0), jnp.ones(3))["params"]["negative_slope"])
        0.25
    """
    if not isinstance(layer, type):
        raise TypeError(f"with_init needs a linen or nnx class, such as nn.Dense, got {layer!r}.")
    steps = as_steps(scheme)
    if not steps:
        raise ValueError(f"with_init needs a scheme, got {scheme!r}.")
    return cast(_Layer, _subclass(layer, steps))


def _subclass(layer: type, steps: tuple[Step, ...]) -> type:
    # Equal calls of a user's factory may have read other data, so its functions must be the same.
    name = layer, steps, tuple(id(function) for step in steps for function in step.user_functions())
    if (known := _CLASSES.get(name)) is not None:
        return known

    methods = adapter_for(layer).methods_with(layer, LayerScheme(steps))
    names = {"__module__": __name__, "__qualname__": layer.__qualname__, "__doc__": layer.__doc__}
    made = _CLASSES[name] = _picklable(type(layer))(layer.__name__, (layer,), methods | names)
    setattr(made, OWN_SCHEME, (layer, steps))
    return made


@functools.cache
def _picklable(metaclass: type) -> type:
    """A metaclass whose classes pickle as the `with_init` call that made them."""

    def reduce(cls: type) -> Any:
        return (_subclass, vars(cls)[OWN_SCHEME]) if OWN_SCHEME in vars(cls) else cls.__qualname__

    made = type(metaclass.__name__, (metaclass,), {})
    copyreg.pickle(made, reduce)
    return made
