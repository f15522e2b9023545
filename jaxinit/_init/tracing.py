"""Which route a model's own initialization takes, and why."""

import logging
import re
from collections.abc import Mapping

import jax
from jax import Array

from jaxinit._base.compat import at_top_level, is_jit_disabled
from jaxinit._base.objects import map_in_order
from jaxinit._base.text import plain
from jaxinit._base.types import Leaf, Module, PyTree
from jaxinit._frameworks import adapter_for
from jaxinit._frameworks.pytree import Example, Model
from jaxinit._init.deferral import Deferral, Eager
from jaxinit._init.meshes import on_any_mesh

logger = logging.getLogger("jaxinit")

# How JAX words the refusals that a direct call would not meet, such as that of `jax.set_mesh`.
_BLAMES_TRACING = re.compile(r"[Tt]racer|traced (array|value)|outside of `jax\.jit`|Deferred")


def blames_tracing(error: Exception) -> bool:
    return isinstance(error, jax.errors.JAXTypeError) or bool(_BLAMES_TRACING.search(str(error)))


def deferred_model(
    model: Module, key: PyTree, example: Example, *, observe: bool, as_jit: bool, effects: bool
) -> tuple[Model, Deferral | None]:
    """Run a model's own initialization, with all that depends on the key deferred.

    Args:
        observe: Whether its parameters are to be described.
        as_jit: Whether to defer its constants too.
        effects: Whether its side effects happen.

    Returns:
        The model, and the deferral that holds its arrays unless it had to be called directly.
    """
    adapter = adapter_for(model)
    eager = (
        Eager.NONE
        if adapter.is_separate or not at_top_level()
        else Eager.SCALARS
        if as_jit
        else Eager.ALL
    )
    deferral, unknown = Deferral(eager, effects=effects), []

    def stand_in(leaf: Leaf, kinds: tuple[type, ...] = (jax.ShapeDtypeStruct,)) -> Leaf:
        unknown.append(isinstance(leaf, jax.ShapeDtypeStruct))
        return deferral.input(leaf) if isinstance(leaf, kinds) else leaf

    keys = key
    if isinstance(key, Array | jax.ShapeDtypeStruct | Mapping | list | tuple):
        keys = map_in_order(lambda leaf: stand_in(leaf, (Array, jax.ShapeDtypeStruct)), key)
    given = Example(*map_in_order(stand_in, (example.inputs, example.kwargs), share=True))

    reason = "jit is disabled, or JAX checks for reused keys"
    if any(unknown) or observe or not (is_jit_disabled() or jax.debug_key_reuse.value):
        try:
            with jax.disable_jit(False), deferral.running():
                made = adapter.create(model, keys, given, observe=observe)
        except (TypeError, ValueError, AttributeError, IndexError) as error:
            if not blames_tracing(error):
                raise
            if any(unknown):
                error.add_note("jaxinit traced the model because an input is a ShapeDtypeStruct.")
                raise
            reason = f"it cannot be traced ({plain(str(error).partition(chr(10))[0])})"
        else:
            if any(unknown) or not deferral.lost_an_operand:
                logger.info("The model ran once, %s, and its draws were deferred.", eager.value)
                return made, deferral
            reason = "it deletes an array that its draws need"
    logger.info("The model is called directly, because %s.", reason)
    return adapter.create(model, key, example, observe=observe), None


def sketch(model: Module, key: PyTree, example: Example) -> tuple[Model, Deferral | None]:
    """A model whose parameters have their shapes, and are not computed."""

    def run(
        key: PyTree, inputs: tuple[object, ...], kwargs: Mapping[str, object]
    ) -> tuple[Model, Deferral | None]:
        given = Example(inputs, kwargs)
        return deferred_model(model, key, given, observe=True, as_jit=True, effects=False)

    return on_any_mesh(run, key, example.inputs, example.kwargs, back=lambda made, _: made)
