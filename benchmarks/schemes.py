"""Each scheme through each interface, on a small and a large model that nothing was tuned to.

A cell gives the seconds of a cold call, and of a second one.
"""

import functools

import flax.linen as nn
import jax
import numpy as np
from flax import nnx

import jaxinit
from benchmarks.timing import cold, seconds, table
from jaxinit import Rule, schemes

KEY, IDS, WORDS = jax.random.key(0), np.ones((1, 8), "i4"), 5003
SIZES = {"2 blocks of width 24": (2, 24), "20 blocks of width 600": (20, 600)}


class Gated(nn.Module):
    depth: int
    width: int
    dense: type = nn.Dense

    @nn.compact
    def __call__(self, ids):
        x = nn.Embed(WORDS, self.width)(ids)
        for block in range(self.depth):
            hidden, y = self.width * (2 + block % 3), nn.RMSNorm()(x)
            x += self.dense(self.width)(nn.silu(self.dense(hidden)(y)) * self.dense(hidden)(y))
        return self.dense(WORDS)(x)


class NnxGated(nnx.Module):
    def __init__(self, depth, width, key, dense=nnx.Linear):
        rngs = nnx.Rngs(key)
        linear = functools.partial(dense, rngs=rngs)
        self.embed, self.head = nnx.Embed(WORDS, width, rngs=rngs), linear(width, WORDS)
        self.blocks = nnx.List(
            nnx.Dict(
                norm=nnx.RMSNorm(width, rngs=rngs),
                gate=linear(width, hidden),
                up=linear(width, hidden),
                down=linear(hidden, width),
            )
            for hidden in (width * (2 + block % 3) for block in range(depth))
        )

    def __call__(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            y = block.norm(x)
            x += block.down(nn.silu(block.gate(y)) * block.up(y))
        return self.head(x)


def interfaces(depth, width):
    """For each, a function of a scheme and of what it makes, and the values to start from."""
    module = Gated(depth, width)
    params = jaxinit.init(module, KEY, IDS)["params"]
    model = jaxinit.init(lambda key: NnxGated(depth, width, key), KEY)

    def in_jit(scheme):
        return jax.jit(lambda key: jaxinit.init(module, key, IDS, scheme=scheme))

    def in_nnx(scheme):
        make = functools.partial(NnxGated, depth, width)
        return functools.partial(jaxinit.init, make, scheme=scheme, forward=lambda m: m(IDS))

    def as_pytree(scheme):
        def forward(tree):
            return module.apply({"params": tree}, IDS)

        return functools.partial(jaxinit.reinit, params, scheme=scheme, forward=forward)

    def with_init(scheme):
        return lambda key: Gated(depth, width, jaxinit.with_init(nn.Dense, scheme)).init(key, IDS)

    def with_init_nnx(scheme):
        return lambda key: NnxGated(depth, width, key, jaxinit.with_init(nnx.Linear, scheme))

    return {
        "`init`, linen": lambda s: lambda key: jaxinit.init(module, key, IDS, scheme=s),
        "`init`, nnx": in_nnx,
        "`init` in `jit`": in_jit,
        "`reinit`, nnx": lambda s: lambda key: jaxinit.reinit(model, key, IDS, scheme=s),
        "`reinit`, a pytree": as_pytree,
        "`describe`": lambda s: lambda _: len(jaxinit.describe(module, IDS, scheme=s)),
        "`with_init`, linen": with_init,
        "`with_init`, nnx": with_init_nnx,
    }, (params, nnx.state(model))


def cell(function):
    (first,) = cold(lambda: function(KEY), rounds=1)
    return f"{first:.2f} / {seconds(lambda: function(KEY)):.2f}"


def rows(depth, width):
    ways, checkpoints = interfaces(depth, width)
    narrow = Gated(depth, 12), jaxinit.init(lambda key: NnxGated(depth, 12, key), KEY)
    bases = [jaxinit.describe(each, IDS) for each in narrow]
    for_layers = {
        "a rule": [Rule("he_normal", role="kernel")],
        "`pytorch`": "pytorch",
        "a config": [{"name": "vit", "std": 0.01}],
    }
    # Each has a version for linen and one for nnx.
    cases = {name: (scheme, scheme) for name, scheme in for_layers.items()}
    cases |= {f"`{name}`": (name, name) for name in ("gpt2", "neox", "fixup")}
    cases["`mup`"] = tuple(map(schemes.mup, bases))
    cases["`pretrained`"] = tuple(schemes.pretrained(jax.device_get(c)) for c in checkpoints)
    for name, (linen, other) in cases.items():
        yield name, *(
            cell(way(other if "nnx" in label else linen))
            if name in for_layers or "with_init" not in label
            else ""
            for label, way in ways.items()
        )  # fmt: skip
    module = Gated(depth, width)
    plain = {
        "`init`, linen": lambda key: module.init(key, IDS),
        "`init`, nnx": functools.partial(NnxGated, depth, width),
        "`init` in `jit`": jax.jit(lambda key: module.init(key, IDS)),
    }
    yield "Flax alone, no scheme", *(cell(plain[label]) if label in plain else "" for label in ways)


def main():
    header = "Scheme", *interfaces(1, 2)[0]
    for title, size in SIZES.items():
        table(f"Schemes on {title}, cold / second call, s", header, rows(*size))
