"""What a model's own initialization makes of each parameter, and whether it means it."""

import dataclasses
import enum
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxinit._base.arguments import is_key_dtype
from jaxinit._base.compat import JaxprEqn, is_traced
from jaxinit._base.types import Leaf, Role
from jaxinit._jaxpr.walk import Atom, Walker, callee, is_key, type_of
from jaxinit._parameters.axis_map import is_copy, is_rearrangement
from jaxinit._parameters.parameter import KERNELS, Parameter
from jaxinit._sampling.running import SAMPLER_NAME


class Made(enum.IntEnum):
    """How an array came to be."""

    CONSTANT = 0  # one number throughout
    FIXED = 1  # the same for every key
    DRAWN = 2
    EDITED = 3  # drawn, then masked, partly overwritten or mapped


@dataclasses.dataclass(frozen=True, eq=False)
class Start:
    """An array's origin. Copies of one array have the very same one."""

    made: Made
    value: complex | None = None
    is_mask: bool = False


def start_of(value: Leaf) -> Start:
    """What can be told of a finished array that does not depend on the key."""
    if value is None or is_traced(value) or not getattr(value, "is_fully_addressable", True):
        return Start(Made.FIXED)
    if is_key_dtype(jnp.result_type(value)) or not np.size(value):
        return Start(Made.FIXED)
    entries = np.asarray(value).ravel()
    is_uniform = entries[0] == entries[-1] and (entries == entries[0]).all()
    return Start(Made.CONSTANT, entries[0].item()) if is_uniform else Start(Made.FIXED)


_FOLDED: dict[str, Callable[..., complex]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative,
    "sqrt": np.sqrt, "exp": np.exp, "log": np.log,
}  # fmt: skip
_MAPS = ("exp", "exp2", "expm1", "log", "log1p")
_OVERWRITES = ("scatter", "scatter-add", "scatter-mul", "dynamic_update_slice", "pad")


class Starts(Walker[Start]):
    """Follows a traced initialization."""

    def constant(self, value: Leaf, atom: Atom) -> Start:
        return start_of(value)

    def step(self, equation: JaxprEqn, operands: list[Start]) -> Sequence[Start]:
        name, inner = equation.primitive.name, callee(equation)
        if inner is None and any(getattr(var.aval, "size", 0) > 1 for var in equation.outvars):
            # A statistic that scales a draw may be edited as it likes.
            pairs = zip(operands, equation.invars, strict=True)
            operands = [
                Start(Made.DRAWN) if x.made is Made.EDITED and type_of(a).size == 1 else x
                for x, a in pairs
            ]
        made = max((x.made for x in operands), default=Made.FIXED)
        called = equation.params.get("name", "") if name == "jit" else name * (name == SAMPLER_NAME)
        # What a sampler does inside is its own business.
        is_sampler = called == SAMPLER_NAME or hasattr(jax.random, called.lstrip("_"))
        if is_sampler and made >= Made.DRAWN and any(map(_is_key_like, equation.invars)):
            return [Start(Made.DRAWN, is_mask=type_of(v).dtype == bool) for v in equation.outvars]
        if "callback" in name:  # it may draw by itself
            return [Start(Made.DRAWN) for _ in equation.outvars]
        if inner is not None or name == "scan":
            return self.walk(equation.params["jaxpr"] if inner is None else inner, operands)
        if is_copy(equation) and len(operands) == len(equation.outvars):
            return operands
        if is_rearrangement(equation) and name != "pad":
            return [dataclasses.replace(operands[0]) for _ in equation.outvars]
        values = [x.value for x in operands]
        if name == "mul" and 0 in values:
            return [Start(Made.CONSTANT, 0)]
        if made is Made.CONSTANT and name in _FOLDED:
            with np.errstate(all="ignore"):
                return [Start(made, _FOLDED[name](*values))]
        if made is Made.CONSTANT and name in ("concatenate", "stack") and len(set(values)) == 1:
            return [Start(made, values[0])]
        if made >= Made.DRAWN:
            made = self._after(equation, operands, made)
        is_mask = [
            getattr(type_of(var), "dtype", None) == np.dtype(bool) for var in equation.outvars
        ]
        return [Start(max(made, Made.FIXED), is_mask=each) for each in is_mask]

    def _after(self, equation: JaxprEqn, operands: list[Start], made: Made) -> Made:
        name, kinds = equation.primitive.name, [x.made for x in operands]
        if name.startswith("reduce") or name in (
            "gather",
            "qr",
            "dot_general",
            "sign",
        ):  # as JAX's orthogonal does
            return Made.DRAWN
        cases = kinds[1:] if name == "select_n" else kinds
        edits = (
            name in _MAPS
            or (name in _OVERWRITES and kinds[0] >= Made.DRAWN)
            or (name in ("select_n", "concatenate") and min(cases) < Made.DRAWN <= max(cases))
            or (
                name == "mul"
                and (Made.FIXED in kinds or any(x.is_mask for x in operands))
                and _varies(equation, operands)
            )
        )
        return Made.EDITED if edits else made


def _is_key_like(atom: Atom) -> bool:
    return is_key(atom) or type_of(atom).dtype == np.uint32


def _varies(equation: JaxprEqn, operands: list[Start]) -> bool:
    """Whether the factor of a draw is an array, not a number that could not be folded."""
    pairs = zip(equation.invars, operands, strict=True)
    return any(type_of(atom).size > 1 for atom, x in pairs if x.made is Made.FIXED or x.is_mask)


_USUAL: dict[Role, tuple[float, ...]] = {
    "bias": (0,), "position": (0,), "other": (0,), "negative_slope": (0, 0.01, 0.25),
}  # fmt: skip
_WEIGHTS: tuple[Role, ...] = (*KERNELS, "embedding")


def deliberate(
    parameters: Sequence[Parameter], starts: Mapping[int, Start], *, has_own_seed: bool
) -> dict[int, str]:
    """The starts that a preset spares, each with the reason, by index.

    Args:
        has_own_seed: Whether the model made keys of its own. If it then ignores the given one, its
            kernels are ordinary draws.
    """
    kernels = [starts[p.index] for p in parameters if p.role in KERNELS] or [
        starts[p.index] for p in parameters if p.role in _WEIGHTS or p.is_unread_matrix
    ]
    all_zero = all(start.value == 0 for start in kernels)
    ignores_key = has_own_seed and all(start.made < Made.DRAWN for start in kernels)
    reasons = {}
    for p in parameters:
        start = starts[p.index]
        if p.has_own_scheme or p.dtype.kind == "c" or start.made is Made.DRAWN:
            continue
        if start.made is Made.EDITED:
            reasons[p.index] = "the model edits its draw"
        elif start.value is None:
            reasons |= {} if ignores_key else {p.index: "the model gives it fixed values"}
        else:
            usual = (1, 1 - p.layout.offset) if p.role == "scale" else _USUAL.get(p.role, ())
            is_usual = np.asarray(start.value).astype(p.dtype) in np.asarray(usual).astype(p.dtype)
            is_position = p.role == "embedding" and "pos" in p.path.lower()
            is_placeholder = p.is_registered or is_position or (all_zero and p.role in _WEIGHTS)
            if not is_usual and not (start.value == 0 and is_placeholder):
                reasons[p.index] = f"the model starts it at {start.value:.4g}"
    return reasons


def copies(parameters: Sequence[Parameter], starts: Mapping[int, Start]) -> dict[int, Parameter]:
    """For each parameter that the model made as a copy, or copied, the first of its twins.

    Equal constants are twins only where the kernels beside them are, as in a cloned network.
    """
    groups: dict[object, dict[int, Parameter]] = defaultdict(dict)
    for p in sorted(parameters, key=lambda p: p.path):
        if starts[p.index].made is not Made.CONSTANT:
            groups[starts[p.index], p.shape].setdefault(p.index, p)
    twins, clones = {}, {}
    for first, *others in (group.values() for group in groups.values() if len(group) > 1):
        for p in (first, *others):
            twins[p.index] = first
            own, its = p.path.split("/"), first.path.split("/")
            while own and its and own[-1] == its[-1] and p is not first:
                own, its = own[:-1], its[:-1]
            clones[tuple(own)] = its
    by_path = {p.path: p for p in parameters}
    for p in parameters if clones else ():
        path = p.path.split("/")
        depths = (depth for depth in range(len(path)) if tuple(path[:depth]) in clones)
        for twin in (by_path.get("/".join([*clones[tuple(path[:d])], *path[d:]])) for d in depths):
            value = starts[p.index].value
            if (
                twin
                and twin.shape == p.shape
                and value is not None
                and starts[twin.index].value == value
            ):
                twins[p.index] = twins.setdefault(twin.index, twin)
    return twins
