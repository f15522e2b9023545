"""Models whose start is sick or healthy. `python -m tests.signal.labels` establishes each label."""

import dataclasses
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import jaxinit
from tests import zoo
from tests.helpers import KEY

inits = jax.nn.initializers
HE, ZEROS, LECUN = inits.he_normal(), inits.zeros, inits.lecun_normal()
CLASSES = 10
X = zoo.noise(64, 32)
IDS = np.random.default_rng(0).integers(50, size=(16, 8))
IMAGES = zoo.noise(16, 8, 8, 3)


@dataclasses.dataclass
class Patient:
    """A model that returns logits first, and the kind of problem that it has, if any."""

    kind: str | None
    body: Callable
    x: object = dataclasses.field(default_factory=lambda: X)

    def start(self):
        model = zoo.Module(self.body)
        return model, jaxinit.init(model, KEY, self.x)

    def diagnose(self):
        model, variables = self.start()
        return jaxinit.diagnose(model, self.x, variables=variables)


def dense(x, init=HE, width=64, bias=0.0, name=None):
    return nn.Dense(width, kernel_init=init, bias_init=inits.constant(bias), name=name)(x)


def head(x, init=LECUN, bias=0.0):
    return dense(x, init, CLASSES, bias, "head")


def stack(x, depth, activation=nn.relu, **options):
    for _ in range(depth):
        x = activation(dense(x, **options))
    return x


def mlp(depth, activation=nn.relu, last=LECUN, **options):
    return lambda _, x: head(stack(x, depth, activation, **options), last)


def residual(depth, end, first=HE, last=LECUN, scale=None):
    def body(_, x):
        x = dense(x, LECUN)
        for _ in range(depth):
            branch = dense(nn.relu(dense(x, first)), end)
            x = x + (nn.LayerNorm(scale_init=scale)(branch) if scale else branch)
        return head(x, last)

    return body


def transformer(depth, init=LECUN, post_norm=False, table=0.02, tied=False, gamma=None):
    def block(m, x):
        def add(x, f, name):
            if post_norm:
                return nn.LayerNorm()(x + f(x))
            y = f(nn.LayerNorm()(x))
            return x + (y * m.param(name, inits.constant(gamma), (64,)) if gamma else y)

        x = add(x, nn.MultiHeadAttention(4, kernel_init=init), "first")
        return add(x, lambda h: dense(nn.gelu(dense(h, init, 128)), init), "second"), None

    def body(_, ids):
        embed = nn.Embed(50, 64, embedding_init=inits.normal(table))
        x, _ = zoo.scanned(zoo.Module, length=depth)(block)(embed(ids))
        x = nn.LayerNorm()(x)
        return embed.attend(x) if tied else head(x)

    return body


def lora(first, second):
    def body(_, x):
        frozen = jax.lax.stop_gradient(dense(x, LECUN, CLASSES))
        return frozen + dense(dense(x, first, 8, name="a"), second, CLASSES, name="b")

    return body


def actor_and_critic(std):
    return lambda _, x: (
        head(stack(x, 6, jnp.tanh, init=inits.normal(std)), inits.normal(std)),
        dense(stack(x, 2), LECUN, 1),
    )


def with_intermediates(m, x):
    hidden = stack(x + m.param("shift", ZEROS, (32,)), 1)
    return head(stack(hidden, 1, init=ZEROS)), hidden


def convolutions(x, depth=3, norm=False, **options):
    for _ in range(depth):
        x = nn.Conv(16, (3, 3), **({"kernel_init": HE} | options))(x)
        x = nn.relu(nn.GroupNorm(4)(x) if norm else x)
    return head(x.mean((1, 2)))


def timed(_, inputs):
    time, x = inputs
    waves = jnp.sin(time[:, None] * np.geomspace(1, 1e-4, 16, dtype="f4"))
    return head(stack(dense(x) + dense(waves), 2))


def adaln_zero(_, x):
    condition, x = nn.silu(dense(x)), dense(x, LECUN)
    for _ in range(3):
        scale, gate = jnp.split(dense(condition, ZEROS, 128), 2, -1)
        x = x + gate * dense(nn.gelu(dense(nn.LayerNorm()(x) * (1 + scale))))
    return head(nn.LayerNorm()(x), ZEROS)


def lstm(_, ids):
    return head(nn.RNN(nn.OptimizedLSTMCell(32))(nn.Embed(50, 32)(ids)))


FRAMES = np.random.default_rng(0).uniform(0, 255, IMAGES.shape).astype("f4")
SMALL = inits.normal(0.02)
PATIENTS = {
    "ReLUs with a bias of -1.2": Patient("dead units", mlp(3, init=LECUN, bias=-1.2)),
    "GELUs with a bias of -12": Patient("dead units", mlp(2, nn.gelu, bias=-12.0)),
    "convolutions with a bias of -5": Patient(
        "dead units", lambda _, x: convolutions(x, bias_init=inits.constant(-5)), IMAGES
    ),
    "tanh with std 3": Patient("saturates", mlp(4, jnp.tanh, init=inits.normal(3))),
    "sigmoids on raw frames": Patient("saturates", mlp(2, nn.sigmoid), FRAMES.reshape(16, -1)),
    "24 post-norm blocks": Patient("collapses", transformer(24, post_norm=True, table=1), IDS),
    "biases that outweigh kernels": Patient(
        "collapses", mlp(6, jnp.tanh, init=inits.normal(0.01), bias=0.5)
    ),
    "a head of std 10": Patient("too large", mlp(2, last=inits.normal(10))),
    "a tied N(0, 1) embedding": Patient("too large", transformer(2, table=1, tied=True), IDS),
    "constant kernels": Patient(
        "identical units", mlp(3, init=inits.constant(0.02), last=inits.constant(0.02))
    ),
    "LoRA with two zeros": Patient("stuck", lora(ZEROS, ZEROS)),
    "zero block kernels": Patient("stuck", transformer(2, ZEROS), IDS),
    "an actor that decays": Patient("vanishes", actor_and_critic(0.002)),
    "zero logits beside intermediates": Patient("dies", with_intermediates),
    "30 ReLUs under Xavier": Patient("vanishes", mlp(30, init=inits.xavier_normal())),
    "30 residual blocks under He": Patient("explodes", residual(30, HE)),
    "a kernel of NaN": Patient("not finite", mlp(2, init=inits.constant(np.nan))),
    "16 sigmoids": Patient("collapses", mlp(16, nn.sigmoid, init=LECUN)),
    "a zero head": Patient(None, mlp(3, last=ZEROS)),
    "a head of std 1e-5": Patient(None, mlp(3, last=inits.normal(1e-5))),
    "a prior in the head's bias": Patient(None, lambda _, x: head(stack(x, 2), ZEROS, -4.6)),
    "Fixup": Patient(None, residual(16, ZEROS, inits.normal((2 / 64 / 16) ** 0.5), ZEROS)),
    "zero scales and a zero head": Patient(None, residual(4, HE, last=ZEROS, scale=ZEROS)),
    "adaLN-Zero": Patient(None, adaln_zero),
    "LoRA": Patient(None, lora(LECUN, ZEROS)),
    "frames that it divides": Patient(None, lambda _, x: convolutions(x / 255, norm=True), FRAMES),
    "a time step of 999": Patient(None, timed, (np.full(64, 999, "f4"), 0.5 * X)),
    "24 ReLUs under He": Patient(None, mlp(24)),
    "8 tanh layers": Patient(None, mlp(8, jnp.tanh, init=inits.orthogonal())),
    "24 pre-norm blocks": Patient(None, transformer(24, SMALL), IDS),
    "2 post-norm blocks": Patient(None, transformer(2, SMALL, post_norm=True, table=1), IDS),
    "a tied N(0, 0.02) embedding": Patient(None, transformer(2, SMALL, tied=True), IDS),
    "LayerScale of 1e-6": Patient(None, transformer(4, gamma=1e-6), IDS),
    "an actor and a critic": Patient(None, actor_and_critic(0.125)),
    "an LSTM": Patient(None, lstm, IDS),
    "convolutions": Patient(None, lambda _, x: convolutions(x), IMAGES),
}
