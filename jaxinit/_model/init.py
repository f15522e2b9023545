"""`init`: a model's own initialization, much sooner."""

import functools
from typing import Any

import jax
from jax.sharding import PartitionSpec, Sharding

from jaxinit._initializers.arguments import Axes
from jaxinit._model import meshes
from jaxinit._model.core import draw_all, params_key, plan
from jaxinit._model.models import declared_shardings, trace_model
from jaxinit._model.parameters import Parameter
from jaxinit._model.rules import Scheme, Steps, as_steps
from jaxinit._model.runner import Runner
from jaxinit._model.tracing import Traced
from jaxinit._model.trees import Flat, nnx_types, placement, substituted


def init(
    model: Any,
    key: Any,
    /,
    *inputs: Any,
    scheme: Scheme | None = None,
    out_shardings: Any = None,
    stack_axis: Axes | None = None,
    **kwargs: Any,
) -> Any:
    """Initialize a whole model, compiling one small program for each distinct parameter.

    Args:
        model: A linen module, or a function from a key to an nnx model or to any pytree.
        key: A key, or for linen a dict of keys.
        inputs: Example inputs, which may be `jax.ShapeDtypeStruct`s.
        scheme: What to draw differently from the model's own initializers, as in `reinit`.
        out_shardings: A sharding, or a pytree prefix of the result (for nnx, of its state). It
            overrides the model's own annotations.
        stack_axis: The axis of a stack of layers, where the shapes leave it open.
        kwargs: For `module.init` or the function, such as `method=` or `train=False`.

    Returns:
        What `module.init(key, *inputs)` or `model(key, *inputs)` returns, to rounding.

    Example:
        >>> import flax.linen as nn
        >>> variables = jaxinit.init(nn.Dense(4), jax.random.key(0), jnp.ones(3), scheme="Xavier")
        >>> variables["params"]["kernel"].shape
        (3, 4)
    """
    if isinstance(model, nnx_types()):
        raise TypeError(
            f"init got an nnx model, {type(model).__name__}, which is initialized already. Use "
            "jaxinit.reinit(model, key, scheme=...), or pass lambda key: Model(rngs=nnx.Rngs(key))."
        )
    steps = as_steps(scheme)
    with Runner() as runner:
        if explicit := meshes.explicit_mesh():
            auto = meshes.automatic(explicit)
            relabel = functools.partial(meshes.moved, source=explicit, target=auto)
            on_auto = substituted((key, inputs, kwargs), (jax.Array, jax.ShapeDtypeStruct), relabel)
            placed = jax.tree.map(relabel, out_shardings)
            with jax.set_mesh(auto):
                try:
                    traced = trace_model(model, *on_auto, read=bool(steps))
                except Exception:
                    traced = None  # the model needs its explicit axes, or fails again below
                flat = traced and _fill(*traced, on_auto[0], steps, placed, stack_axis, runner)
            if flat:
                for index, leaf in enumerate(flat.leaves):
                    flat.leaves[index] = meshes.moved(leaf, auto, explicit)
                return flat.build()
        traced = trace_model(model, key, inputs, kwargs, read=bool(steps))
        return _fill(*traced, key, steps, out_shardings, stack_axis, runner).build()


def _fill(
    traced: Traced,
    parameters: list[Parameter],
    key: Any,
    steps: Steps,
    out_shardings: Any,
    stack_axis: Axes | None,
    runner: Runner,
) -> Flat:
    from jaxinit._model.accelerator.evaluate import evaluate, pinned_shardings, place

    flat = traced.flat
    draws = plan(parameters, steps, stack_axis)
    replaced = {draw.parameter.index for draw in draws}
    asked = declared_shardings(flat) | _overrides(out_shardings, flat)
    shardings = [asked.get(index) for index in range(len(flat.leaves))]
    own = pinned_shardings(traced) if draws else {}
    for index in replaced:
        if shardings[index] is None:
            shardings[index] = own[index] if index in own else placement(flat.leaves[index])

    leaves = evaluate(traced, replaced, shardings, runner)
    if draws:
        leaves |= draw_all(draws, params_key(key), shardings, runner)
    for index, sharding in asked.items():
        if index not in leaves and sharding is not None and hasattr(flat.leaves[index], "shape"):
            leaves[index] = place(flat.leaves[index], sharding)
    return flat.updated(leaves)


def _overrides(out_shardings: Any, flat: Flat) -> dict[int, Any]:
    if out_shardings is None:
        return {}
    if isinstance(out_shardings, nnx_types()):
        out_shardings = Flat.of(out_shardings).tree()
    try:
        full = jax.tree.broadcast(out_shardings, flat.tree(), is_leaf=lambda node: node is None)
        entries = flat.structure.flatten_up_to(full)
    except ValueError as error:
        raise ValueError(
            f"out_shardings must be a prefix of the model's variables: {error}"
        ) from None
    for entry in entries:
        if not isinstance(entry, Sharding | PartitionSpec | None):
            raise TypeError(f"out_shardings must hold shardings or None, got {entry!r}.")
    return {index: entry for index, entry in enumerate(entries) if entry is not None}
