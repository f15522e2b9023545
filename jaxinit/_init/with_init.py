"""`with_init`: a layer class that initializes itself by a scheme."""

import copyreg
import functools
import weakref
from collections.abc import Collection, Hashable
from typing import Any, TypeVar, cast

from jaxinit._base.types import Leaf
from jaxinit._frameworks import adapter_for
from jaxinit._frameworks.known import OWN_SCHEME
from jaxinit._frameworks.pytree import Example, KeySource, Model
from jaxinit._init.draws import redrawn
from jaxinit._init.planning import Plan, Task, described, planned
from jaxinit._rules.rules import Scheme, Step, as_steps
from jaxinit._sampling.program import typed_key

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

    def redraw(
        model: Model, new: Collection[int], key: KeySource, example: Example | None, whole: bool
    ) -> dict[int, Leaf]:
        task = Task(steps)
        parameters = [
            p for p in described(model, task, example) if model.is_separate or p.index in new
        ]
        # Another method than __call__ may make only some of the parameters that the scheme is for.
        plan = planned(model, parameters, task, key.like, partial=not whole)
        draws = [draw for draw in plan.draws if draw.parameter.index in new]
        plan = Plan(
            [],
            draws,
            [(scale, kernel) for scale, kernel in plan.norms if kernel.index in new],
            {index: load for index, load in plan.loads.items() if index in new},
        )
        is_random = any(draw.program.random for draw in draws) or any(
            load.grown_axis is not None for load in plan.loads.values()
        )
        return redrawn(model, plan, typed_key(key.take()) if is_random else None)

    methods = adapter_for(layer).methods_with(layer, redraw)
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
