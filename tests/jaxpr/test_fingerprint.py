import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxinit._jaxpr.fingerprint import Shared
from jaxinit._jaxpr.rewrite import inlined
from jaxinit._jaxpr.walk import Evaluator

X = np.arange(4, dtype="f4").reshape(2, 2)


def shared(function):
    return Shared.of(inlined(jax.make_jaxpr(function)(X, X), lambda _: False)[0])


def in_a_loop(table):
    return lambda x, y: jax.lax.fori_loop(0, 2, lambda _, z: jax.jit(lambda z: z * table)(z), x)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda x, y: x - y, lambda x, y: y - x),
        (lambda x, y: jnp.sin(x) - jnp.cos(x), lambda x, y: -(jnp.sin(x) - jnp.cos(x))),
        (lambda x, y: x * 0.0, lambda x, y: x * -0.0),
        (lambda x, y: (x + y, x), lambda x, y: (x + y, y)),
        (lambda x, y: x.sum(0), lambda x, y: x.sum(1)),
        (in_a_loop(X), in_a_loop(X.T)),
    ],
)
def test_near_twins_differ_and_twins_do_not(first, second):
    assert shared(first) != shared(second)
    assert shared(first) == shared(lambda x, y: first(x, y))


def test_inlining_takes_a_copy_of_an_inner_array():
    table = X.copy()
    jaxpr, arrays = inlined(jax.make_jaxpr(jax.jit(lambda x: x + table))(X), lambda _: False)
    table[:] = 0
    np.testing.assert_array_equal(Evaluator().walk(jaxpr, [*arrays, X])[0], 2 * X)
