"""`reinit`: new values for the parameters that a scheme matches."""

from collections.abc import Mapping, Sequence
from typing import TypeVar, overload

import jax
from jax.typing import ArrayLike

from jaxinit._base.text import plain
from jaxinit._base.types import Axes, Module, PyTree
from jaxinit._frameworks import adapter_for
from jaxinit._frameworks.pytree import Example, Forward, Model
from jaxinit._init.deferral import Deferred
from jaxinit._init.draws import params_key, placement, redrawn
from jaxinit._init.planning import Task, described, planned
from jaxinit._init.tracing import sketch
from jaxinit._rules.rules import Rule, Scheme, Step, as_steps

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
        *inputs: Example inputs for its call, which may be `jax.ShapeDtypeStruct`s.
        scheme: A name, a `Rule`, a preset, or a list of these, in which the first match wins.
        variables: For linen, the variables to start from.
        forward: A call that shows how the parameters are used, such as `lambda model: model(x)`.
            For linen it gets the variables, and the example input serves without it.
        stack_axis: The axis of a stack of layers, where the shapes leave it open.
        **kwargs: Keywords for its call.

    Returns:
        New variables for linen, or else a new model.

    Examples:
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
    unfit: dict[str, str] = {}
    if given.is_separate:
        blueprint = sketch(model, key, example)[0]
        parameters = described(blueprint, task, example)
        given, unfit = _fitted(given, blueprint, steps)
        indices = {"/".join(site.path): site.index for site in given.sites()}
        parameters = [
            p.moved_to(indices[p.path], given.leaves[indices[p.path]].dtype) for p in parameters
        ]
    else:
        parameters = described(given, task, example if inputs or kwargs else None)
    plan = planned(given, parameters, task, root)
    replaced = plan.replaced
    _refuse([unfit[p.path] for p in parameters if p.path in unfit and p.index not in replaced])
    if any(
        isinstance(x, jax.ShapeDtypeStruct) and i not in replaced
        for i, x in enumerate(given.leaves)
    ):
        empty = (
            v
            for v in given.variables()
            if v.index not in replaced and isinstance(given.leaves[v.index], jax.ShapeDtypeStruct)
        )
        raise ValueError(
            "The model has only shapes, "
            f"and the scheme gives no value to {plain('/'.join(next(empty).path))}. "
            "Use jaxinit.init, which computes all that the scheme leaves."
        )
    return given.rebuilt(redrawn(given, plan, root))


def _fitted(given: Model, blueprint: Model, steps: Sequence[Step]) -> tuple[Model, dict[str, str]]:
    """The given variables in the module's shapes, and what was wrong with each misfit.

    Such a parameter is only a shape, for the scheme to fill. Its layer's statistics start anew.
    """
    have, need = (
        {site.path: m.leaves[site.index] for site in m.sites()} for m in (given, blueprint)
    )
    unfit = {path: "is not the module's" for path in have if path not in need}
    rules = [step for step in steps if isinstance(step, Rule) and step.path]
    _refuse(
        [
            f"{'/'.join(p)} {why}"
            for p, why in unfit.items()
            if not any(r.may_match("/".join(p)) for r in rules)
        ]
    )
    for path, leaf in need.items():
        if path not in have:
            unfit[path] = "is missing"
        elif have[path].shape != leaf.shape:
            unfit[path] = f"has shape {have[path].shape}, not {leaf.shape}"
    if not unfit:
        return given, {}

    layers, asked = {path[:-1] for path in unfit}, blueprint.shardings()
    weights, new = {site.index: site.path for site in blueprint.sites()}, {}
    state = [v for v in blueprint.variables() if v.path[:-1] in layers and v.index not in weights]
    for index, path in weights.items():
        old = have.get(path, need[path])
        where = asked.get(index) or (
            placement(old) if path in have and old.ndim == need[path].ndim else None
        )
        new[index] = jax.ShapeDtypeStruct(need[path].shape, old.dtype, sharding=where)
    for variable in state:
        leaf = blueprint.leaves[variable.index]
        new[variable.index] = leaf.full_lower() if isinstance(leaf, Deferred) else leaf
    stale = {v.path for v in given.variables() if v.path[:-1] in layers and v.path not in have}
    paths = {*unfit, *stale, *(variable.path for variable in state)}
    fitted = given.with_layers_of(type(blueprint)(blueprint.rebuilt(new)), paths)
    return fitted, {"/".join(path): f"{'/'.join(path)} {why}" for path, why in unfit.items()}


def _refuse(problems: Sequence[str]) -> None:
    if problems:
        raise ValueError(
            f"variables do not belong to this module and input: {plain('; '.join(problems))}. "
            "Only what a rule draws may be missing, left over or of another shape."
        )
