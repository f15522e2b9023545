import re
import tracemalloc

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization, traverse_util

import jaxinit
from jaxinit import Rule
from jaxinit.schemes import pretrained
from tests.helpers import (
    APIS,
    AUTO,
    EXPLICIT,
    KEY,
    assert_same_trees,
    compilations,
    f64,
    mesh_of,
    needs_nnx,
    nnx,
    params_of,
)

pytestmark = [pytest.mark.usefixtures("standard_promotion"), pytest.mark.filterwarnings("ignore")]
IDS, OTHER = np.arange(6).reshape(2, 3), jax.random.key(1)
NEW_HEAD = Rule(jaxinit.keep, path="head/*")


class Net(nn.Module):
    words: int = 40
    classes: int = 5

    @nn.compact
    def __call__(self, ids):
        embed = nn.Embed(self.words, 16, name="embed")
        x = nn.BatchNorm(True, name="norm")(nn.Dense(16, name="body")(embed(ids)))
        head = nn.Sequential([lambda x: nn.BatchNorm(True)(nn.Dense(self.classes)(x))], name="head")
        return embed.attend(x), head(x)


def nnx_net(key, words=40, classes=5):
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.embed, self.body = nnx.Embed(words, 16, rngs=rngs), nnx.Linear(16, 16, rngs=rngs)
            self.norm = nnx.BatchNorm(16, use_running_average=True, rngs=rngs)
            self.head = nnx.Sequential(
                nnx.Linear(16, classes, rngs=rngs),
                nnx.BatchNorm(classes, use_running_average=True, rngs=rngs),
            )

        def __call__(self, ids):
            return self.embed.attend(x := self.norm(self.body(self.embed(ids)))), self.head(x)

    return Net(nnx.Rngs(key))


def trained(api):
    """A model in which no variable has its starting value."""
    model = Net().init(OTHER, IDS) if api == "linen" else nnx_net(OTHER)
    return jax.tree.map(lambda x: x + jax.random.uniform(KEY, x.shape), model)


def stored(tree, writer, folder):
    if writer == "msgpack":
        pure = tree if isinstance(tree, dict) else nnx.to_pure_dict(tree)
        return serialization.msgpack_restore(serialization.to_bytes(pure))
    import orbax.checkpoint as ocp

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "model", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "model")


@pytest.mark.parametrize("writer", ["orbax", "msgpack"])
@pytest.mark.parametrize("api", APIS)
def test_a_new_head_and_a_longer_vocabulary(api, writer, tmp_path):
    old = trained(api)
    checkpoint = stored(old if api == "linen" else nnx.state(old), writer, tmp_path)
    scheme = [NEW_HEAD, pretrained(checkpoint, grow="embed/*")]
    if api == "linen":
        new, own = (jaxinit.init(Net(50, 3), KEY, IDS, scheme=s) for s in (scheme, None))
        logits = Net().apply(old, IDS)[0], Net(50, 3).apply(new, IDS)[0]

        def part(variables, name):
            return [collection.get(name) for collection in dict(sorted(variables.items())).values()]
    else:
        new, own = (jaxinit.init(nnx_net, KEY, 50, 3, scheme=s) for s in (scheme, None))
        logits = old(IDS)[0], new(IDS)[0]

        def part(model, name):
            return nnx.state(getattr(model, name))

    for name, source in [("body", old), ("norm", old), ("head", own)]:
        assert_same_trees(part(new, name), part(source, name), tolerance=0)
    before, after = (f64(params_of(model)["embed/embedding"]) for model in (old, new))
    np.testing.assert_array_equal(after[:40], before)
    noise = (after[40:] - before.mean(0)) / before.std(0)
    assert (
        noise.std() == pytest.approx(1e-5**0.5, rel=0.2)
        and len(np.unique(after[40:], axis=0)) == 10
    )
    np.testing.assert_allclose(logits[1][..., :40], logits[0], rtol=1e-5)


@pytest.mark.parametrize(
    "form",
    [
        lambda v: traverse_util.flatten_dict(v),
        lambda v: traverse_util.flatten_dict(v, sep="/"),
        lambda v: {"state": nn.FrozenDict(v)},
        lambda v: {name: {"model": collection} for name, collection in v.items()},
        lambda v: jax.tree.map(lambda x: nn.Partitioned(np.asarray(x, "f8"), (None,) * x.ndim), v),
        lambda v: {"/".join(path[1:]): x for path, x in traverse_util.flatten_dict(v).items()},
    ],
    ids=["tuples", "paths", "too deep", "deep inside", "boxed float64", "no collections"],
)
def test_every_form(form):
    old = trained("linen")
    assert_same_trees(jaxinit.init(Net(), KEY, IDS, scheme=pretrained(form(old))), old, tolerance=0)


def test_a_backbone_and_any_pytree():
    def make(key):
        return {
            "backbone": eqx.nn.MLP(3, 4, 5, 1, key=key),
            "head": jnp.zeros(4),
            "steps": jnp.int32(0),
        }

    old = make(OTHER)["backbone"]
    new = jaxinit.init(make, KEY, scheme=[Rule("keep", path=["head", "steps"]), pretrained(old)])
    assert_same_trees(new["backbone"], old, tolerance=0)
    with pytest.raises(ValueError, match=r"fits as the model's '[ab]' and as the model's '[ab]'"):
        jaxinit.reinit({"a": old, "b": old}, KEY, scheme=pretrained(old))
    both = [Rule(pretrained({name: old}), path=f"{name}/*") for name in "ab"]
    assert_same_trees(
        jaxinit.reinit(dict.fromkeys("ab", make(KEY)["backbone"]), KEY, scheme=both)["b"], old, 0
    )


@needs_nnx
def test_ties_and_random_streams():
    def make(key):
        model = nnx.Dict(
            a=nnx.Linear(2, 2, rngs=nnx.Rngs(key)), drop=nnx.Dropout(0.5, rngs=nnx.Rngs(key))
        )
        model.b = model.a
        return model

    old = make(OTHER)
    new = jaxinit.init(make, KEY, scheme=pretrained(nnx.state(old, nnx.Param)))
    assert new.a is new.b and (new.a.kernel[...] == old.a.kernel[...]).all()
    assert_same_trees(nnx.state(jaxinit.init(make, KEY, scheme=pretrained(old))), nnx.state(old), 0)


def test_one_error_lists_everything_before_anything_is_drawn():
    old = trained("linen")
    old["params"]["bodie"] = old["params"].pop("body")
    old["params"]["norm"]["scale"] = np.ones(16, int)
    with compilations() as seen, pytest.raises(ValueError) as caught:
        jaxinit.init(Net(50, 3), KEY, IDS, scheme=pretrained(old, grow="embd/*"))
    assert not seen
    for line in [
        "body/kernel (nearest: params/bodie/kernel)",
        "params/bodie/bias (nearest: body/bias)",
        "embed/embedding has shape (40, 16) in the checkpoint, and (50, "
        "16) in the model; if its old",
        "head/BatchNorm_0/mean has shape (5,)",
        "norm/scale is int64 in the checkpoint",
        "grow='embd/*'",
        "unused=",
    ]:
        assert line in str(caught.value)


def test_what_may_be_missing_or_left_over_and_what_may_not():
    old = trained("linen")
    with pytest.raises(ValueError, match="may only grow"):
        jaxinit.describe(Net(30), IDS, scheme=pretrained(old, grow="embed"))
    state = {"params": old["params"], "step": 7, "opt_state": [{"mu": old["params"]}]}
    scheme = [
        Rule("keep", path=["*/mean", "*/var"]),
        pretrained(state, unused=["step", "opt_state/*"]),
    ]
    assert {p.note for p in jaxinit.describe(Net(), IDS, scheme=scheme)} == {"loaded"}
    with pytest.raises(ValueError, match=r"(?s)norm/mean.*step"):
        jaxinit.describe(Net(), IDS, scheme=pretrained(state))
    with pytest.raises(ValueError, match="never applies"):
        jaxinit.describe(Net(), IDS, scheme=[pretrained(old), NEW_HEAD])
    with pytest.raises(TypeError, match="Restore it first"):
        pretrained("checkpoints/model")


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT])
def test_under_a_mesh_each_device_gets_its_shard_and_nothing_is_compiled(axis_type):
    kernel = np.random.default_rng(0).normal(size=(1024, 2048)).astype("f4")
    boxed = nn.with_partitioning(nn.initializers.normal(), (None, ("x", "y")))
    layer = nn.Dense(2048, False, kernel_init=boxed, param_dtype=jnp.bfloat16)
    with jax.set_mesh(mesh_of(axis_type)):
        key, scheme, x = jax.random.key(0), pretrained({"kernel": kernel}), np.ones(1024, "f4")
        jaxinit.describe(layer, x, scheme=scheme)
        tracemalloc.start()
        with compilations() as seen:
            w = jaxinit.init(layer, key, x, scheme=scheme)["params"]["kernel"].value
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert not seen and peak < 1.2 * w.nbytes
    assert {shard.data.shape for shard in w.addressable_shards} == {(1024, 512)}
    np.testing.assert_array_equal(w, kernel.astype(jnp.bfloat16))


def test_the_result_shares_no_memory_with_the_checkpoint_and_works_inside_jit():
    old = trained("linen")
    new = jaxinit.init(Net(), KEY, IDS, scheme=pretrained(old))
    jax.tree.map(lambda x: x.delete(), new)

    def grown(checkpoint):
        return jaxinit.init(Net(50), KEY, IDS, scheme=pretrained(checkpoint, grow="embed"))

    assert_same_trees(jax.jit(grown)(old), grown(old))


@pytest.mark.parametrize("head", ["resized", "missing", "renamed"])
def test_reinit_with_a_new_head(head):
    old = trained("linen")
    for collection in old.values() if head != "resized" else ():
        part = collection.pop("head")
        collection |= {"head": {"old": part}} if head == "renamed" else {}
    rule = Rule(jaxinit.schemes.pytorch(), path="head/*")
    new = jaxinit.reinit(Net(classes=3), KEY, IDS, variables=old, scheme=rule)
    fresh = jaxinit.init(Net(classes=3), KEY, IDS, scheme=rule)
    assert jax.tree.structure(new) == jax.tree.structure(fresh)
    assert_same_trees([c["head"] for c in new.values()], [fresh[name]["head"] for name in new], 0)
    assert new["batch_stats"]["norm"]["mean"] is old["batch_stats"]["norm"]["mean"]
    with pytest.raises(ValueError, match=re.escape("head/Dense_0/bias")):
        jaxinit.reinit(
            Net(classes=3),
            KEY,
            IDS,
            variables=old,
            scheme=Rule("ones", path="head/*", role="kernel"),
        )
