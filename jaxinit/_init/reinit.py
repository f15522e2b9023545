"""`reinit`: new values for the parameters that a scheme matches."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TypeVar, overload

import jax
from jax.typing import ArrayLike

from jaxinit._base.text import plain
from jaxinit._base.types import Axes, Module, PyTree
from jaxinit._frameworks import adapter_for
from jaxinit._frameworks.pytree import Example, Model
from jaxinit._init.draws import params_key, redrawn
from jaxinit._init.planning import Task, described, planned
from jaxinit._init.reading import Forward
from jaxinit._init.tracing import sketch
from jaxinit._parameters.parameter import Parameter
from jaxinit._rules.rules import Scheme, as_steps

_Values = TypeVar("_Values")


@overload
def reinit(
    model: object, key: ArrayLike | Mapping[str, ArrayLike], /, *inputs: object, scheme: Scheme,
    variables: _Values, forward: Forward | None = None, stack_axis: Axes | None = None,
    **kwargs: object,
) -> _Values: ...  # fmt: skip
@overload
def reinit(
    model: _Values, key: ArrayLike, /, *inputs: object, scheme: Scheme,
    forward: Forward | None = None, stack_axis: Axes | None = None, **kwargs: object,
) -> _Values: ...  # fmt: skip
def reinit(
    model: Module, key: PyTree, /, *inputs: object, scheme: Scheme, variables: PyTree = None,
    forward: Forward | None = None, stack_axis: Axes | None = None, **kwargs: object,
) -> PyTree:  # fmt: skip
    """Draw again the parameters that a scheme matches, and keep everything else as it is.

    A draw's key comes from `key` and the parameter's path. Dtypes, boxes, shardings and ties
    survive, and no argument is changed.

    Args:
        model: A linen module, an nnx or Equinox model, or any pytree of parameters.
        key: A key.
        inputs: Example inputs for its call, which may be `jax.ShapeDtypeStruct`s.
        scheme: A name, a `Rule`, a preset, or a list of these, in which the first match wins.
        variables: For linen, the variables to start from.
        forward: A call that shows how the parameters are used, such as `lambda model: model(x)`.
            For linen it gets the variables, and the example input serves without it.
        stack_axis: The axis of a stack of layers, where the shapes leave it open.
        kwargs: Keywords for its call.

    Returns:
        New variables for linen, or else a new model.

    Example:
        >>> import flax.linen as nn
        >>> layer, key, x = nn.Dense(2), jax.random.key(0), jnp.ones(3)
        >>> rule = jaxinit.Rule(jaxinit.ones, role="bias")
        >>> new = jaxinit.reinit(layer, key, x, variables=layer.init(key, x), scheme=rule)
        >>> new["params"]["bias"].tolist()
        [1.0, 1.0]
    """
    steps, root = as_steps(scheme), params_key(key)
    if not steps:
        raise ValueError(f"reinit needs a scheme, got {scheme!r}, which would change nothing.")
    given = adapter_for(model).existing(model, variables)
    task, example = Task(steps, forward, stack_axis), Example(inputs, kwargs)
    if given.is_separate:
        parameters = _in_variables(described(sketch(model, key, example)[0], task, example), given)
    else:
        parameters = described(given, task, example if inputs or kwargs else None)
    plan = planned(given, parameters, task, root)
    drawn = {draw.parameter.index for draw in plan.draws}
    for index, leaf in enumerate(given.leaves):
        if isinstance(leaf, jax.ShapeDtypeStruct) and index not in drawn:
            name = next((str(p) for p in parameters if p.index == index), "some of its state")
            raise ValueError(
                f"The model has only shapes, and the scheme gives no value to {name}. "
                "Use jaxinit.init, which computes all that the scheme leaves."
            )
    return given.rebuilt(redrawn(given, plan, root))


def _in_variables(parameters: Sequence[Parameter], given: Model) -> list[Parameter]:
    """Point a module's parameters at the leaves of the given variables."""
    indices = {"/".join(site.path): site.index for site in given.sites()}
    slots = {path: given.leaves[index] for path, index in indices.items()}
    expected = {parameter.path: parameter.shape for parameter in parameters}
    problems = [f"{path} is not the module's" for path in slots if path not in expected]
    for path, shape in expected.items():
        if path not in slots:
            problems.append(f"{path} is missing")
        elif slots[path].shape != shape:
            problems.append(f"{path} has shape {slots[path].shape}, not {shape}")
    if problems:
        more = f"; and {len(problems) - 4} more" if len(problems) > 4 else ""
        raise ValueError(
            "variables do not belong to this module and input: "
            f"{plain('; '.join(problems[:4]))}{more}."
        )
    return [
        dataclasses.replace(p, index=indices[p.path], dtype=slots[p.path].dtype) for p in parameters
    ]
