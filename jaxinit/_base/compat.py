"""Every version switch, and every name of JAX's that is only semi-public.

`jax.extend` is slow to import, so its names load when they are first asked for.
"""

import importlib
import itertools
import sys
import traceback
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, cast

import jax
from jax.core import ShapedArray, Trace, Tracer, eval_context
from jax.interpreters.partial_eval import dce_jaxpr

if TYPE_CHECKING:
    from jax.extend.core import (
        ClosedJaxpr,
        DebugInfo,
        Jaxpr,
        JaxprEqn,
        Literal,
        Primitive,
        Var,
        new_jaxpr_eqn,
        set_current_trace,
    )

__all__ = [
    "ClosedJaxpr", "DebugInfo", "Jaxpr", "JaxprEqn", "Literal", "Primitive", "ShapedArray", "Trace",
    "Tracer", "Var", "dce_jaxpr", "eval_context", "new_jaxpr_eqn", "set_current_trace",
]  # fmt: skip


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(name)
    return getattr(_extension("core"), name)


@cache
def _extension(name: str) -> Any:
    return importlib.import_module(f"jax.extend.{name}")


def is_traced(*values: object) -> bool:
    """Whether any of the values is a tracer."""
    return any(isinstance(value, Tracer) for value in values)


def current_trace() -> Trace:
    """The transformation that traces the caller, or JAX's plain evaluation."""
    return _extension("core").find_top_trace(())


@cache
def _evaluation() -> Trace:
    with eval_context():
        return current_trace()


def at_top_level() -> bool:
    """Whether no transformation is tracing the caller."""
    return current_trace() is _evaluation()


def is_jit_disabled() -> bool:
    return cast(Any, jax.config).jax_disable_jit


def stand_in_for(trace: Trace, parent: Trace) -> None:
    """Make `get_opaque_trace_state` give the parent's state under `trace`.

    Libraries compare these states to forbid changing an object from inside a transformation.
    """
    trace._weakref = parent._weakref


def value_is_required() -> bool:
    """Whether JAX would raise without the concrete value that it asks a tracer for.

    Mostly it only asks, as in every `jnp.asarray`.
    """
    callers = itertools.islice(traceback.walk_stack(sys._getframe(2)), 3)
    return any(f.f_code.co_name in ("concrete_or_error", "expand_bool_indices") for f, _ in callers)


def retraced() -> Any:
    """A context in which every jitted function is traced anew, and other traces stay cached."""
    from jax.experimental.xla_metadata import set_xla_metadata

    return set_xla_metadata(jaxinit_trace=next(_TOKENS))


_TOKENS = itertools.count()


def define_key_type(
    name: str, words: int, random_bits: Callable[..., jax.Array], split: Callable[..., jax.Array]
) -> object:
    """An `impl` for `wrap_key_data`, whose keys can draw, split, and do nothing else."""

    def refuse(*_: object) -> jax.Array:
        raise NotImplementedError("A fused key only draws and splits.")

    return _extension("random").define_prng_impl(
        key_shape=(words,), random_bits=random_bits, split=split, seed=refuse,
        fold_in=refuse, name=name, tag=name,
    )  # fmt: skip


def can_shard_mulhi() -> bool:
    return jax.__version_info__ >= (0, 12) or jax.device_count() == 1


def compiler_options() -> dict[str, object]:
    """What makes XLA quicker on draws. JAX refuses options on a nested `jit`."""
    if jax.default_backend() != "cpu":
        return {}
    # The older emitter compiles these kernels sooner.
    older = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
    return {"xla_cpu_prefer_vector_width": 512, **older}
