"""The weights that a key gives, and stored configs, must be the same in every release.

golden.json is a record of this release. Add to it with `python -m tests.test_golden`, which never
changes an entry. The other tests show that the values are right.
"""

import json
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest

import jaxinit
from jaxinit._sampling.bits import random_bits
from tests import catalogue, zoo
from tests.helpers import f64, lenient, params_of

PATH = Path(__file__).with_name("golden.json")
GOLDEN = json.loads(PATH.read_text())
IMPLS = ("threefry2x32", "philox4x32")


def sample(values):
    """A few entries, and a sum that any other change would move."""
    flat = f64(values).ravel().view(float)
    return [*flat[:: -(-flat.size // 4)], flat @ np.cos(np.arange(flat.size)) / flat.size**0.5]


def draw(config, shape, dtype, impl):
    with jax.enable_x64(dtype == "float64"):
        return sample(jaxinit.get(config)(jax.random.key(42, impl=impl), shape, dtype))


def bits(impl, width):
    with jax.enable_x64():
        return jax.jit(lambda k: random_bits(k, width, (5,)))(
            jax.random.key(42, impl=impl)
        ).tolist()


def scheme(name):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            nn.vmap(nn.GRUCell, **axes)(3, name="cells")(x[..., :3], x)
            return jaxinit.with_init(nn.Dense, "Default")(2, name="dense")(x)

    with lenient():
        variables = jaxinit.init(Net(), jax.random.key(42), zoo.noise(2, 4), scheme=name)
    # With no scheme, only the layer from with_init has weights of ours.
    ours = [w for path, w in params_of(variables).items() if name or path.startswith("dense")]
    return sample(np.concatenate([w.ravel() for w in ours]))


STREAMS = {"draw": draw, "bits": bits, "scheme": scheme}


@pytest.mark.parametrize("entry", GOLDEN, ids=lambda entry: json.dumps(entry["call"]))
def test_stream(entry):
    kind, *arguments = entry["call"]
    got = STREAMS[kind](*arguments)
    if kind == "bits":
        assert got == entry["values"]
    else:
        np.testing.assert_allclose(got, entry["values"], rtol=0, atol=5e-6 * max(map(abs, got)))


def calls():
    inits = dict(map(catalogue.make, catalogue.NAMES))
    for init, shape in inits.items():
        yield ["draw", init.to_config(), list(shape), "float32", IMPLS[0]]
    for name in ("he_normal", "he_uniform", "normal", "orthogonal"):
        for dtype, impl in [("float32", 1), ("float64", 0), ("float64", 1), ("complex64", 0)]:
            yield ["draw", {"name": name}, [6, 5], dtype, IMPLS[impl]]
    arrays = jaxinit.trunc_normal(np.arange(5, dtype="f4"), a=-np.inf, method="clamp")
    for init in (arrays, jaxinit.blocks("orthogonal", 2, 0)):
        yield ["draw", init.to_config(), [6, 5], "float32", IMPLS[0]]
    yield from (["bits", impl, width] for impl in IMPLS for width in (32, 64))
    yield from (["scheme", name] for name in ("pytorch", "keras", None))


def missing():
    return [call for call in calls() if call not in [entry["call"] for entry in GOLDEN]]


def test_every_stream_is_recorded():
    assert not missing()


if __name__ == "__main__":
    new = [{"call": call, "values": STREAMS[call[0]](*call[1:])} for call in missing()]
    PATH.write_text("[\n" + ",\n".join(map(json.dumps, GOLDEN + new)) + "\n]\n")
