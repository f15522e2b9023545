"""Keys that are equal only for programs that provably compute the same function."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from jaxinit._model.jaxprs import JaxprEqn, Literal, Var, is_jaxpr, opened


class _Itself:
    """Equal only for the same object, which it keeps alive so that its id is not reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


class Fingerprints:
    """Compares whole structures, never digests of them. It remembers the inner jaxprs it saw."""

    def __init__(self) -> None:
        self._inner: dict[_Itself, Hashable] = {}

    def program(
        self,
        inputs: Sequence[Var],
        equations: Sequence[JaxprEqn],
        outputs: Sequence[Var | Literal],
    ) -> Hashable:
        numbers = {var: number for number, var in enumerate(inputs)}

        def atom(atom: Var | Literal) -> Hashable:
            return (
                (atom.aval, self._value(atom.val)) if isinstance(atom, Literal) else numbers[atom]
            )

        steps: list[Hashable] = [tuple(var.aval for var in inputs)]
        count = len(inputs)
        for equation in equations:
            params = tuple((name, self._value(value)) for name, value in equation.params.items())
            operands = tuple(map(atom, equation.invars))
            results = tuple(var.aval for var in equation.outvars)
            steps.append((equation.primitive, params, equation.ctx, operands, results))
            for var in equation.outvars:
                numbers[var], count = count, count + 1
        # Unlike a tuple, a frozenset remembers its hash.
        return frozenset([(*steps, tuple(map(atom, outputs)))])

    def _value(self, value: Any) -> Any:
        if is_jaxpr(value):
            itself = _Itself(value)
            if itself not in self._inner:
                jaxpr, consts = opened(value)
                body = self.program([*jaxpr.constvars, *jaxpr.invars], jaxpr.eqns, jaxpr.outvars)
                self._inner[itself] = body, tuple(map(self._value, consts))
            return self._inner[itself]
        if isinstance(value, tuple | list):
            return type(value), tuple(map(self._value, value))
        if isinstance(value, float | complex | np.ndarray | np.generic):
            # By bytes, which tell 0.0 from -0.0.
            array = np.asarray(value)
            return array.dtype, array.shape, array.tobytes()
        try:
            hash(value)
        except TypeError:
            return _Itself(value)
        return type(value), value
