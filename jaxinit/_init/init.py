"""`init`: a model's own initialization, much sooner."""

import contextlib
import functools
import gc
import logging
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Any, cast

import jax
from jax import Array
from jax.sharding import PartitionSpec, Sharding
from jax.typing import ArrayLike

from jaxinit._base.objects import patched, survey
from jaxinit._base.types import Axes, Leaf, Module, Placement, PyTree
from jaxinit._frameworks import adapter_for
from jaxinit._frameworks.pytree import Example, Forward, Model
from jaxinit._init.accelerator.cut import is_split
from jaxinit._init.accelerator.evaluate import Wish
from jaxinit._init.deferral import Deferral, Deferred
from jaxinit._init.draws import kin_of, new_leaves, own_placement, params_key, pin_of, placement
from jaxinit._init.meshes import on_any_mesh
from jaxinit._init.planning import Plan, Task, described, planned
from jaxinit._init.promises import Promise
from jaxinit._init.runner import Runner
from jaxinit._init.tracing import deferred_model
from jaxinit._rules.rules import Scheme, as_steps

logger = logging.getLogger("jaxinit")


def init(
    model: Module,
    key: ArrayLike | Mapping[str, ArrayLike],
    /,
    *inputs: object,
    scheme: Scheme | None = None,
    forward: Forward | None = None,
    out_shardings: PyTree = None,
    stack_axis: Axes | None = None,
    **kwargs: object,
) -> PyTree:
    """Initialize a whole model as its own code would, with little wait for the compiler.

    Args:
        model: A linen module, or a function from a key to an nnx model or to any pytree.
        key: A key, or for linen a dict of keys.
        *inputs: Example inputs, which may be `jax.ShapeDtypeStruct`s.
        scheme: What to draw differently from the model's own initializers, as in `reinit`.
        forward: A call that shows how the parameters are used, such as `lambda model: model(x)`.
            For linen it gets the variables, and the example input serves without it.
        out_shardings: A sharding, or a pytree prefix of the result (for nnx, of its state). It
            overrides the model's own annotations.
        stack_axis: The axis of a stack of layers, where the shapes leave it open.
        **kwargs: For `module.init` or the function, such as `method=` or `train=False`.

    Returns:
        What `module.init(key, *inputs)` or `model(key, *inputs)` returns, to rounding.

    Examples:
        >>> import flax.linen as nn
        >>> variables = jaxinit.init(nn.Dense(4), jax.random.key(0), jnp.ones(3), scheme="Xavier")
        >>> variables["params"]["kernel"].shape
        (3, 4)
    """
    run = functools.partial(_initialized, model, Task(as_steps(scheme), forward, stack_axis))
    with _collector_paused():
        return on_any_mesh(run, key, inputs, kwargs, out_shardings, back=_relabelled)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """A trace makes many objects that all stay alive. Searching them takes a fifth of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _relabelled(value: PyTree, relabel: Callable[[Leaf], Leaf]) -> PyTree:
    made = adapter_for(value)(value)
    return made.rebuilt(dict(enumerate(map(relabel, made.leaves))))


def _initialized(
    model: Module, task: Task, key: PyTree,
    inputs: tuple[object, ...], kwargs: Mapping[str, object], out_shardings: PyTree,
) -> PyTree:  # fmt: skip
    is_sharded = out_shardings is not None or not jax.sharding.get_abstract_mesh().empty
    example, steps = Example(inputs, kwargs), task.steps
    made, deferral = deferred_model(
        model, key, example, observe=bool(steps), as_jit=is_sharded, effects=True
    )
    root, plan = None, Plan([], [], [])
    if steps:
        parameters = described(made, task, example if made.is_separate else None)
        root = params_key(key)
        plan = planned(made, parameters, task, root, start=deferral or True)
    asked = made.shardings() | _overrides(out_shardings, made)
    if any(map(is_split, asked.values())) and (deferral is None or deferral.computed_early):
        logger.warning(
            "The model needs the values of its own draws, so its parameters may be whole on every "
            "device before they are sharded."
        )
    with Runner() as runner:
        replaced = plan.replaced
        placed = {i: asked.get(i) or own_placement(made.leaves[i]) for i in replaced}
        leaves = _computed(made, deferral, asked, replaced, runner)
        leaves |= new_leaves(made, plan, root, placed.__getitem__, runner)
    return made.rebuilt(leaves) if leaves else made.value


def _computed(
    model: Model,
    deferral: Deferral | None,
    asked: Mapping[int, Placement],
    skipped: Collection[int],
    runner: Runner,
) -> dict[int, Array]:
    """Put real arrays in the place of deferred ones, wherever the model keeps them.

    Returns:
        The leaves that must still be replaced in it.
    """
    leaves = {}
    for index, leaf in enumerate(model.leaves):
        is_real = hasattr(leaf, "shape") and not (deferral and deferral.owns(leaf))
        if is_real and index in asked and index not in skipped:
            leaves[index] = jax.device_put(leaf, asked[index])
    if deferral is None:
        return leaves

    seen, holders = survey(model.value, deferral.owns)
    wanted: list[tuple[int | None, Deferred]] = [
        (i, x) for i, x in enumerate(model.leaves) if deferral.owns(x) and i not in skipped
    ]
    listed = set(map(id, model.leaves))
    wanted += [(None, x) for key, x in seen.items() if key not in listed and deferral.owns(x)]
    # One array at two paths stays one, unless they are sharded apart or `jit` is the standard.
    requests: dict[Hashable, tuple[Promise, Wish]] = {}
    kin = kin_of(model)
    names = []
    for position, array in wanted:
        promise, where = array.promise, None if position is None else asked.get(position)
        if where is not None and promise.value is None and _is_constraint(promise):
            promise = promise.operation.operands[0]  # type: ignore[union-attr]
        where = where or (
            None if promise.value is not None else pin_of(promise) or placement(array)
        )
        names.append((id(array), where, position if model.is_separate else None))
        requests[names[-1]] = promise, Wish(where, kin(position))
    promises, wishes = zip(*requests.values(), strict=True) if requests else ((), ())
    results = dict(zip(requests, deferral.compute(promises, wishes, runner), strict=True))
    deferral.is_finished = True

    real: dict[int, Array] = {}
    for (position, array), name in zip(wanted, names, strict=True):
        array.promise.value = real.setdefault(id(array), results[name])
        if position is not None:
            model.leaves[position] = results[name]
            if results[name] is not real[id(array)]:
                leaves[position] = results[name]
    model.value = patched(model.value, holders, real)
    return leaves


def _is_constraint(promise: Promise) -> bool:
    name = promise.operation and promise.operation.equation.primitive.name
    return name == "sharding_constraint"


def _overrides(out_shardings: PyTree, model: Model) -> dict[int, Placement]:
    if out_shardings is None:
        return {}
    prefix, state = adapter_for(out_shardings).as_state(out_shardings), model.as_state(model.value)
    try:
        full = jax.tree.broadcast(prefix, state, is_leaf=lambda node: node is None)
        entries = cast(Any, jax.tree.structure(state)).flatten_up_to(full)
    except ValueError as error:
        raise ValueError(
            f"out_shardings must be a prefix of the model's variables: {error}"
        ) from None
    for entry in entries:
        if not isinstance(entry, Sharding | PartitionSpec | None):
            raise TypeError(f"out_shardings must hold shardings or None, got {entry!r}.")
    return {index: entry for index, entry in enumerate(entries) if entry is not None}
