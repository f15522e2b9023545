"""A draw as data, and the one `jit` that runs it."""

import dataclasses
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec, Sharding


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Program:
    """`function(key, *operands, **options)`. New operands compile nothing; new options do."""

    function: Callable[..., Array] = dataclasses.field(metadata={"static": True})
    options: tuple[tuple[str, Any], ...] = dataclasses.field(metadata={"static": True})
    random: bool = dataclasses.field(metadata={"static": True})
    operands: tuple[Any, ...]

    @classmethod
    def of(
        cls, function: Callable[..., Array], *operands: Any, random: bool = True, **options: Any
    ) -> "Program":
        return cls(function, tuple(options.items()), random, operands)

    def __call__(self, key: Any) -> Array:
        return self.function(key, *self.operands, **dict(self.options))


def typed_key(key: Any) -> Array:
    """Return one typed key, from a typed or a legacy one."""
    dtype = getattr(key, "dtype", None)
    if dtype == np.uint32 and key.ndim:
        key = jax.random.wrap_key_data(key)
    elif dtype is None or not jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        got = type(key).__name__ if dtype is None else f"a value of type {dtype}"
        raise TypeError(
            f"key must be a JAX random key, got {got}. "
            "Use jax.random.key(seed), or rngs.params() in nnx."
        )
    if key.ndim:
        raise ValueError(
            f"key must be a single key, got a batch of shape {key.shape}. "
            "Use jax.vmap to draw with each of them."
        )
    return key


@cache
def _top_level() -> tuple[Callable[[], Any], Any]:
    from jax.extend.core import get_opaque_trace_state

    with jax.core.eval_context():
        return get_opaque_trace_state, get_opaque_trace_state()


def current_trace() -> Any:
    """A value that is equal for callers under the very same JAX transformation."""
    return _top_level()[0]()


def at_top_level() -> bool:
    """Whether no JAX transformation is tracing the caller."""
    return current_trace() == _top_level()[1]


def jit_at_top_level(function: Callable[..., Any], out_shardings: Any = None) -> Any:
    """`jax.jit` with the compiler options that JAX refuses on a nested one."""
    options: dict[str, Any] = {}
    if jax.default_backend() == "cpu":
        options["xla_cpu_prefer_vector_width"] = 512
        if jax.__version_info__ < (0, 11):  # its older emitter compiles these kernels sooner
            options["xla_cpu_use_fusion_emitters"] = False
    return jax.jit(function, out_shardings=out_shardings, compiler_options=options)


def in_shards(function: Callable[..., Array], sharding: Any) -> Callable[..., Array]:
    """Make a function's result sharded in its type too, if the sharding is on an explicit mesh.

    There each step would be pinned as replicated. With the axes made automatic, the result's
    sharding flows back to the counters, and each device draws only its own shard.
    """
    if isinstance(sharding, PartitionSpec):
        sharding = NamedSharding(jax.sharding.get_abstract_mesh(), sharding)
    if not isinstance(sharding, NamedSharding) or not sharding.mesh.explicit_axes:
        return function
    mesh, spec = sharding.mesh, sharding.spec
    names = (entry if isinstance(entry, tuple) else (entry,) for entry in spec)
    typed = PartitionSpec(*(tuple(n for n in each if n in mesh.explicit_axes) for each in names))
    return jax.sharding.auto_axes(
        lambda *arguments: jax.lax.with_sharding_constraint(function(*arguments), spec),
        axes=mesh.explicit_axes,
        out_sharding=NamedSharding(mesh, typed),
    )


@lru_cache(maxsize=256)
def _jitted(sharding: Any, top_level: bool) -> Any:
    def draw(program: Program, key: Any) -> Array:
        key = typed_key(key) if program.random else None
        return in_shards(Program.__call__, sharding)(program, key)

    return jit_at_top_level(draw, sharding) if top_level else jax.jit(draw, out_shardings=sharding)


def prepare(program: Program, key: Any, sharding: Any = None) -> tuple[Any, tuple[Any, ...]]:
    """Return the jitted function that runs the program, and its arguments."""
    top_level = at_top_level()
    if not program.random:
        key = None
    if sharding is not None:
        _check_sharding(sharding)
        placed = top_level and isinstance(sharding, Sharding) and getattr(key, "committed", False)
        if placed and key.sharding.device_set != sharding.device_set:
            key = jax.device_put(key, _replicated(sharding))
    return _jitted(sharding, top_level), (program, key)


def _replicated(sharding: Sharding) -> Sharding:
    if isinstance(sharding, NamedSharding):
        return NamedSharding(sharding.mesh, PartitionSpec())
    return sharding


def _check_sharding(sharding: Any) -> None:
    if not isinstance(sharding, Sharding | PartitionSpec):
        raise TypeError(
            f"out_sharding must be a NamedSharding or a PartitionSpec, got {sharding!r}."
        )
    if isinstance(sharding, PartitionSpec) and jax.sharding.get_abstract_mesh().empty:
        raise ValueError(
            f"out_sharding={sharding} needs a mesh. Call under jax.set_mesh(mesh), "
            "or pass NamedSharding(mesh, spec)."
        )
