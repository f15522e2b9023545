"""Running a model's own initialization once, with the costly part put off until all of it is known.

Under a `Deferral`, an operation on a `Deferred` array is noted, not run. Unlike `jit`'s tracers,
such an array computes its value whenever Python asks for it, then or later, so the model's code
runs as it does in a direct call.
"""

import contextlib
import enum
import functools
import itertools
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Sharding

from jaxinit._base.arguments import is_key_dtype
from jaxinit._base.compat import (
    JaxprEqn,
    Literal,
    Primitive,
    ShapedArray,
    Trace,
    Tracer,
    Var,
    at_top_level,
    current_trace,
    eval_context,
    is_traced,
    new_jaxpr_eqn,
    set_current_trace,
    stand_in_for,
    value_is_required,
)
from jaxinit._base.types import Leaf, PyTree
from jaxinit._init.accelerator.evaluate import Wish, evaluate
from jaxinit._init.accelerator.host import cast_number, constant_array
from jaxinit._init.promises import Needs, Operation, Promise, ancestry, program_of
from jaxinit._init.runner import Runner
from jaxinit._jaxpr.rewrite import Traits, frozen, traits
from jaxinit._jaxpr.walk import Evaluator, type_of
from jaxinit._sampling.chunks import may_share
from jaxinit._sampling.running import SAMPLER_NAME


class Eager(enum.Enum):
    """Which operations on real arrays run at once."""

    ALL = "as in a direct call"
    SCALARS = "as under jit but for scalars"  # `jnp.zeros(device=)` places only a real fill value
    NONE = "as under jit"


class Deferred(Tracer):
    """An array whose value is computed when it is needed."""

    __slots__ = ("deferral", "promise")

    def __init__(self, deferral: "Deferral", promise: Promise) -> None:
        super().__init__(deferral, promise.atom.aval)
        self.deferral, self.promise, promise.array = deferral, promise, weakref.ref(self)

    def full_lower(self) -> Leaf:
        """The real array. JAX calls this before it evaluates an operation."""
        self.deferral.let_draws_out |= (
            self.promise.needs is Needs.KEY and not self.promise.operation
        )
        if not isinstance(self.promise.value, Array):
            self.deferral.compute_early(self.promise)
        return self.promise.value

    def to_concrete_value(self) -> Leaf:
        is_known = self.promise.needs is not Needs.UNKNOWN_INPUT
        return self.full_lower() if is_known and value_is_required() else None

    def _is_direct(self) -> bool:
        as_direct = self.deferral.eager is Eager.ALL or self.deferral.is_finished
        return as_direct and self.promise.needs is not Needs.UNKNOWN_INPUT

    def __getattr__(self, name: str) -> object:
        if name in ("block_until_ready", "copy_to_host_async") and self._is_direct():
            return getattr(self.full_lower(), name)
        return super().__getattr__(name)

    def __repr__(self) -> str:
        return repr(self.full_lower()) if self._is_direct() else super().__repr__()

    def __str__(self) -> str:
        return str(self.full_lower()) if self._is_direct() else repr(self)

    @property
    def sharding(self) -> Sharding:
        if not self._is_direct():
            raise AttributeError("A tracer has no sharding. Use jax.typeof(x).sharding.")
        if self.promise.placed or self.promise.value is not None:
            return self.full_lower().sharding
        return self.deferral.key_sharding  # nnx asks at every assignment


def _from_value(name: str, is_property: bool) -> object:
    def method(self: Deferred, *args: object, **kwargs: object) -> object:
        unknown = self.promise.needs is Needs.UNKNOWN_INPUT
        unfit = name == "__index__" and (self.ndim or self.dtype.kind not in "iub")
        if unknown or unfit:  # JAX's own error, which some callers expect
            own = getattr(Tracer, name, None) or getattr(type(self.aval), name).fun
            return own.fget(self) if is_property else own(self, *args, **kwargs)
        found = getattr(self.full_lower(), name)
        return found if is_property else found(*args, **kwargs)

    return property(method) if is_property else method


for _name in (
    "__array__", "__bool__", "__int__", "__float__", "__complex__", "__index__", "__dlpack__",
    "__dlpack_device__", "__format__", "__reduce__", "item", "tolist", "tobytes", "devices",
    "addressable_data",
    "addressable_shards", "committed", "device", "is_fully_addressable",
    "is_fully_replicated",
):  # fmt: skip
    setattr(Deferred, _name, _from_value(_name, isinstance(getattr(Tracer, _name, None), property)))


def shape_of(leaf: Leaf) -> jax.ShapeDtypeStruct:
    """All that is known of a leaf without its value."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf
    kind = jax.typeof(leaf)
    sharding = None if kind.sharding.mesh.empty else kind.sharding
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=sharding, weak_type=kind.weak_type)


def _settings() -> tuple[bool, object]:
    """What decides an operation's result and its device, and is not in its equation."""
    return jax.enable_x64.value, jax.default_device.value


def _calls_a_sampler(primitive: Primitive, operands: Sequence[Leaf]) -> bool:
    is_call = primitive.name in ("jit", SAMPLER_NAME)
    return is_call and any(is_key_dtype(jax.typeof(x).dtype) for x in operands)


class _Outcome(NamedTuple):
    kinds: list[Any]
    effects: object
    traits: Traits


class Deferral(Trace):
    """Notes the operations that depend on a key, and runs those that cannot wait.

    Args:
        eager: Which operations on real arrays run at once.
        effects: Whether side effects happen. If not, they are dropped.
        may_mutate: Whether objects from outside may be changed, as in a direct call.

    Attributes:
        computed_early: Whether the model asked for the value of something random.
        let_draws_out: Whether that was an array or a seed, from which any array may then be made.
        has_own_seed: Whether it used keys that do not come from the given one.
    """

    def __init__(self, eager: Eager, *, effects: bool, may_mutate: bool = True) -> None:
        super().__init__()
        self.eager, self._effects = eager, effects
        self._parent, self._top_level, self._settings = current_trace(), at_top_level(), _settings()
        self._orders = itertools.count()
        self._outcomes: dict[Hashable, _Outcome] = {}
        self.computed_early = self.let_draws_out = self.has_own_seed = self.is_finished = False
        self.key_sharding: Any = None
        self._may_share, self._takes_every_draw = may_share(), False
        self.requires_low = self._parent.requires_low
        self._borrowed: list[Array] = []
        if may_mutate:
            stand_in_for(self, self._parent)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with set_current_trace(self):
            yield

    def input(self, value: Leaf) -> Deferred:
        """Stand for a key, or for an array of which only a `ShapeDtypeStruct` is known."""
        if isinstance(value, jax.ShapeDtypeStruct):
            kind = jax.typeof(value)
            return Deferred(self, Promise(Var(kind), Needs.UNKNOWN_INPUT, operation=None))
        self.key_sharding = None if is_traced(value) else value.sharding
        return Deferred(self, Promise(Var(jax.typeof(value)), Needs.KEY, value=value))

    def take_every_draw(self, key: Array) -> None:
        """Put off the draws from real keys too, which lie where this one does."""
        self.key_sharding, self._takes_every_draw = key.sharding, True

    @property
    def takes_programs(self) -> bool:
        """Under other settings an operation runs at once, so it must be one of JAX's own."""
        has_no_mesh = jax.sharding.get_abstract_mesh().empty
        return self._may_share and has_no_mesh and _settings() == self._settings

    @property
    def lost_an_operand(self) -> bool:
        """Whether the model deleted or donated an array that a deferred operation still needs."""
        return any(array.is_deleted() for array in self._borrowed)

    def owns(self, value: object) -> TypeGuard[Deferred]:
        return isinstance(value, Deferred) and value.deferral is self

    def promise_of(self, value: Leaf) -> Promise:
        if self.owns(value):
            return value.promise
        if isinstance(value, Deferred) and value.deferral.is_finished:
            value = value.full_lower()
        kind = jax.typeof(value)
        if not isinstance(value, Array) and not np.ndim(value):
            return Promise(Literal(value := frozen(value), kind), value=value)
        self._borrowed += [value] if isinstance(value, Array) and not is_traced(value) else []
        placed = not is_traced(value) and np.ndim(value) and getattr(value, "committed", False)
        needs = value.promise.needs if isinstance(value, Deferred) else Needs.NOTHING
        return Promise(Var(kind), needs, bool(placed), frozen(value))

    def compute(
        self, promises: Sequence[Promise], wishes: Sequence[Wish], runner: Runner
    ) -> list[Array]:
        """Return the values, each with its placement if it is given one."""
        jaxpr, sources = program_of(promises)
        values = evaluate(jaxpr, [source.value for source in sources], wishes, runner)
        for promise, value in zip(promises, values, strict=True):
            promise.value = value
        return values

    def compute_early(self, promise: Promise) -> None:
        kind, is_random = type_of(promise.atom), promise.needs is not Needs.NOTHING
        self.computed_early |= is_random
        self.let_draws_out |= is_random and (
            kind.size > 1 or not jnp.issubdtype(kind.dtype, jnp.floating)
        )
        # What the model still holds is kept too, or a chain of such requests would be quadratic.
        held = (
            p
            for p in ancestry([promise])[1:]
            if p.value is None and p.operation and p.array() is not None
        )
        wanted = [promise, *held] if jax.sharding.get_abstract_mesh().empty else [promise]
        context = eval_context() if self._top_level else set_current_trace(self._parent)
        x64, device = self._settings
        with context, jax.enable_x64(x64), jax.default_device(device), Runner() as runner:
            self.compute(wanted, [Wish()] * len(wanted), runner)

    def stage_value(self, value: Leaf) -> Leaf:
        if isinstance(value, Array):
            return value
        if self.eager is Eager.NONE or (self.eager is Eager.SCALARS and np.ndim(value)):
            return Deferred(self, self.promise_of(value))
        with set_current_trace(self._parent):
            return (
                self._parent.stage_value(value)
                if jax.typeof(value).weak_type
                else jax.device_put(frozen(value))
            )

    def process_primitive(self, primitive: Primitive, operands: Any, params: Any, /) -> PyTree:
        waits = any(map(self.owns, operands)) or (
            self._takes_every_draw and _calls_a_sampler(primitive, operands)
        )
        self.has_own_seed |= primitive.name.startswith("random_") and not waits
        if self.eager is Eager.ALL and not waits:
            return self._run(primitive, operands, params)
        given = list(map(jax.typeof, operands))
        kinds, effects, (places, embeds) = self._outcome(primitive, given, params)
        are_arrays = all(isinstance(kind, ShapedArray) for kind in (*kinds, *given))
        at_once = (
            not are_arrays  # a mutable reference
            or (self._effects and (effects or params.get("compiler_options_kvs")))
            or (self._effects and _settings() != self._settings)
            or (self.eager is Eager.ALL and embeds)  # the model may yet change that array
            or (self.eager is Eager.SCALARS and not waits and not any(kind.ndim for kind in kinds))
        )
        if at_once:
            return self._run(primitive, operands, params)
        results = self._note(primitive, list(map(self.promise_of, operands)), params, kinds, places)
        return results if primitive.multiple_results else results[0]

    def _outcome(self, primitive: Primitive, given: list[Any], params: Any) -> _Outcome:
        """Worked out once, since layers repeat."""
        question = primitive, _settings(), jax.sharding.get_abstract_mesh(), *given, *params.items()
        with contextlib.suppress(KeyError, TypeError):  # a few parameters cannot be hashed
            return self._outcomes[question]
        kinds, effects = primitive.abstract_eval(*given, **params)
        kinds = kinds if primitive.multiple_results else [kinds]
        outcome = _Outcome(kinds, effects, traits(primitive.name, params))
        with contextlib.suppress(TypeError):
            self._outcomes[question] = outcome
        return outcome

    def _note(
        self, primitive: Primitive, operands: list[Promise], params: Any, kinds: Any, places: bool
    ) -> list[Deferred]:
        is_cast = primitive.name == "convert_element_type" and isinstance(operands[0].atom, Literal)
        if (
            is_cast
            and (number := cast_number(primitive.name, [operands[0].value], params)) is not None
        ):
            return [Deferred(self, self.promise_of(number))]
        outputs, atoms = list(map(Var, kinds)), [operand.atom for operand in operands]
        equation = new_jaxpr_eqn(atoms, outputs, primitive, params, set())
        operation = Operation(next(self._orders), equation, operands)
        needs = max((operand.needs for operand in operands), default=Needs.NOTHING)
        placed = places or any(operand.placed for operand in operands)
        return [Deferred(self, Promise(var, needs, placed, None, operation)) for var in outputs]

    def _run(self, primitive: Primitive, operands: Sequence[Leaf], params: Any) -> PyTree:
        real = [x.full_lower() if self.owns(x) else x for x in operands]
        with set_current_trace(self._parent):
            array = constant_array(primitive.name, real, params) if self._top_level else None
            if array is not None:
                return array
            return self._parent.process_primitive(primitive, real, params)

    def _staged(self, method: str, *arguments: Any, **params: object) -> PyTree:
        """Note an operation that is given a Python function, by letting `jit`'s trace take it."""
        *functions, operands = arguments
        results: list[Any] = []

        def staging(*tracers: Array) -> list[Array]:
            results.append(getattr(current_trace(), method)(*functions, tracers, **params))
            return list(results[0])

        with self.running():
            new = _Noting(self).walk(jax.make_jaxpr(staging)(*operands), list(operands))
        return results[0].update(new) if hasattr(results[0], "update") else new

    def _called(
        self, method: str, primitive: Primitive, function: Any, *rest: Any, **params: object
    ) -> PyTree:
        if not self._top_level:  # a transformation around `init` may need the derivative
            return self._staged(method, primitive, function, *rest, **params)
        with self.running():
            return function.call_wrapped(*rest[-1])

    process_shard_map = functools.partialmethod(_staged, "process_shard_map")
    process_custom_jvp_call = functools.partialmethod(_called, "process_custom_jvp_call")
    process_custom_vjp_call = functools.partialmethod(_called, "process_custom_vjp_call")

    def process_call(self, _: Primitive, function: Any, operands: Any, params: object, /) -> PyTree:
        with self.running():
            return function.call_wrapped(*operands)

    def cur_qdd(self, value: Any) -> object:
        return value.cur_qdd()


class _Noting(Evaluator):
    def __init__(self, deferral: Deferral) -> None:
        self._deferral = deferral

    def step(self, equation: JaxprEqn, operands: list[Leaf]) -> Sequence[Leaf]:
        name, params = equation.primitive.name, equation.params
        promises, kinds = (
            list(map(self._deferral.promise_of, operands)),
            map(type_of, equation.outvars),
        )
        return self._deferral._note(
            equation.primitive, promises, params, kinds, traits(name, params).places
        )
