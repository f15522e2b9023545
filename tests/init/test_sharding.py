import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxinit
from jaxinit._init import runner
from tests.helpers import (
    AUTO,
    EXPLICIT,
    assert_same_trees,
    assert_shard_local,
    mesh_of,
    needs_nnx,
    nnx,
    params_of,
)  # fmt: skip
from tests.zoo import Module, scanned

pytestmark = pytest.mark.usefixtures("standard_promotion")
SHAPE = (32, 48)
LECUN = nn.initializers.lecun_normal()
meshes = pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT])
with_and_without_scheme = pytest.mark.parametrize("scheme", [None, "pytorch"])


@pytest.fixture
def programs(monkeypatch):
    """The compiled text of what `init` runs."""
    texts, with_programs = [], runner._with_programs

    def spy(jobs):
        planned = with_programs(jobs)
        for step in (job.first_step() for job, _ in planned):
            texts.append(step.function.lower(*step.arguments).compile().as_text())
        return planned

    monkeypatch.setattr(runner, "_with_programs", spy)
    return texts


def check(model, expected, mesh, spec, programs):
    kernel = next(iter(v for path, v in params_of(model).items() if path.endswith("kernel")))
    assert kernel.sharding.mesh == mesh
    assert kernel.sharding.is_equivalent_to(NamedSharding(mesh, spec), kernel.ndim)
    assert_shard_local("\n".join(programs), SHAPE)
    assert_same_trees(jax.device_get(jax.tree.leaves(model)), jax.tree.leaves(expected()))


def linen(init, **options):
    return jaxinit.init(
        nn.Dense(48, kernel_init=init), jax.random.key(0), jnp.ones((4, 32)), **options
    )


@meshes
@with_and_without_scheme
@pytest.mark.parametrize("logical", [False, True])
def test_linen_boxes(axis_type, scheme, logical, programs):
    mesh = mesh_of(axis_type)
    box = (
        nn.with_logical_partitioning(LECUN, ("in", "out"))
        if logical
        else nn.with_partitioning(LECUN, ("y", "x"))
    )
    with jax.set_mesh(mesh), nn.logical_axis_rules([("in", "y"), ("out", "x")]):
        variables = linen(box, scheme=scheme)
    check(variables, lambda: linen(LECUN, scheme=scheme), mesh, P("y", "x"), programs)


def nnx_layer(init, **options):
    make = lambda key: nnx.Linear(*SHAPE, kernel_init=init, rngs=nnx.Rngs(key))  # noqa: E731
    return jaxinit.init(make, jax.random.key(0), **options)


@needs_nnx
@meshes
@with_and_without_scheme
@pytest.mark.parametrize("override", [None, P("y")])
def test_nnx_metadata(axis_type, scheme, override, programs):
    mesh = mesh_of(axis_type)
    with jax.set_mesh(mesh), nnx.logical_axis_rules([("out", "x")]):
        model = nnx_layer(
            nnx.with_partitioning(LECUN, (None, "out")), scheme=scheme, out_shardings=override
        )
    check(model, lambda: nnx_layer(LECUN, scheme=scheme), mesh, override or P(None, "x"), programs)


@needs_nnx
@with_and_without_scheme
def test_an_nnx_stack_keeps_the_sharding_of_a_direct_call(scheme):
    def make(key):
        init = nnx.with_partitioning(LECUN, (None, "x"))
        layer = nnx.vmap(lambda key: nnx.Linear(*SHAPE, kernel_init=init, rngs=nnx.Rngs(key)))
        return layer(jax.random.split(key, 2))

    with jax.set_mesh(mesh_of(AUTO)):
        kernel = jaxinit.init(make, jax.random.key(0), scheme=scheme).kernel.get_value()
    assert kernel.addressable_shards[0].data.shape == (2, 32, 24)


@meshes
@with_and_without_scheme
def test_out_shardings_with_no_current_mesh(axis_type, scheme, programs):
    mesh = mesh_of(axis_type)
    shardings = {"params": {"kernel": NamedSharding(mesh, P("x", "y")), "bias": None}}
    variables = linen(LECUN, scheme=scheme, out_shardings=shardings)
    check(variables, lambda: linen(LECUN, scheme=scheme), mesh, P("x", "y"), programs)


@with_and_without_scheme
def test_a_model_that_needs_its_explicit_axes(scheme, programs):
    def init(sharded, **options):
        def body(m, x):
            y = nn.Dense(48, kernel_init=jaxinit.lecun_normal())(x)
            return jnp.einsum("bi,bi->b", y, y, out_sharding=P("x") if sharded else None)

        return jaxinit.init(
            Module(body), jax.random.key(0), jnp.ones((4, 32)), scheme=scheme, **options
        )

    mesh = mesh_of(EXPLICIT)
    with jax.set_mesh(mesh):
        variables = init(True, out_shardings=P("y"))
    check(variables, lambda: init(False), mesh, P("y"), programs)


def test_bad_out_shardings():
    with pytest.raises(ValueError, match="must be a prefix"):
        linen(LECUN, out_shardings={"weights": None})
    with pytest.raises(TypeError, match="must hold shardings"):
        linen(LECUN, out_shardings="x")


def test_a_stacks_axis_name_need_not_be_in_the_mesh():
    def body(m, x):
        return nn.Dense(32, kernel_init=nn.with_partitioning(LECUN, (None, "x")))(x)

    axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
    stack = nn.vmap(Module, **axes, metadata_params={nn.PARTITION_NAME: "layers"})(body)
    with jax.set_mesh(mesh_of(AUTO)):
        variables = jaxinit.init(stack, jax.random.key(0), jnp.ones((3, 8)))
    assert params_of(variables)["Dense_0/kernel"].addressable_shards[0].data.shape == (3, 8, 16)


@needs_nnx
def test_reinit_of_an_abstract_model_is_sharded():
    init = nnx.with_partitioning(LECUN, (None, "x"))
    with jax.set_mesh(mesh_of(AUTO)):
        model = nnx.eval_shape(lambda: nnx.Linear(*SHAPE, kernel_init=init, rngs=nnx.Rngs(0)))
        kernel = jaxinit.reinit(model, jax.random.key(0), scheme="pytorch").kernel.get_value()
    assert kernel.addressable_shards[0].data.shape == (32, 24)


def test_jaxs_own_samplers_get_the_fused_bits(programs):
    linen(nn.initializers.normal(), out_shardings=NamedSharding(mesh_of(AUTO), P()))
    assert any("_fused_bits" in text for text in programs)
    assert not any(" while(" in text for text in programs)  # JAX's Threefry is a loop on the CPU


@meshes
@pytest.mark.parametrize("axis", [0, 1])
def test_a_scanned_stack_is_drawn_in_shards(axis_type, axis, programs):
    def body(m, x):
        return nn.Dense(32)(nn.Dense(48, name="up")(x)), None

    def init(**options):
        stack = scanned(Module, axis, 2)(body)
        return jaxinit.init(stack, jax.random.key(0), jnp.ones(32), **options)

    layer = {"kernel": P(None, None, "x"), "bias": None}
    with jax.set_mesh(mesh_of(axis_type)):
        variables = init(out_shardings={"params": {"up": layer, "Dense_0": layer}})
    assert_shard_local("\n".join(programs), (2, *SHAPE))
    assert_same_trees(jax.device_get(variables), init())
