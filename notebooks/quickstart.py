# %% [markdown]
# # Quickstart
# jaxinit in real Flax models. Run it with `make demo`, or cell by cell in an editor.
# The photograph is scikit-learn's `china.jpg` (by danielbuechele, CC BY 2.0).

# %%
import timeit

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx
from sklearn.datasets import load_sample_image

import jaxinit

key = jax.random.key(0)
photo = jnp.asarray(load_sample_image("china.jpg")[None, :224, 200:424] / 255)

# %% [markdown]
# ## A linen ViT, through `kernel_init`

# %%
vit_init = jaxinit.trunc_normal(std=0.02)


class ViT(nn.Module):
    width: int = 192

    @nn.compact
    def __call__(self, images):
        x = nn.Conv(self.width, (16, 16), 16, kernel_init=vit_init)(images)
        x = x.reshape(len(x), -1, self.width)
        x = x + self.param("pos_embed", vit_init, x.shape[1:])
        for _ in range(12):
            x = x + nn.MultiHeadAttention(3, kernel_init=vit_init)(nn.LayerNorm()(x))
            hidden = nn.Dense(4 * self.width, kernel_init=vit_init)(nn.LayerNorm()(x))
            x = x + nn.Dense(self.width, kernel_init=vit_init)(nn.gelu(hidden))
        return nn.Dense(1000, kernel_init=vit_init, name="head")(nn.LayerNorm()(x).mean(1))


head = jaxinit.init(ViT(), key, photo)["params"]["head"]["kernel"]
print(f"linen ViT: std {head.std():.5f} (0.02 cut at ±2σ is 0.01759), max {abs(head).max():.4f}")

# %% [markdown]
# ## An nnx model

# %%
rngs = nnx.Rngs(0)
mlp = nnx.Sequential(
    nnx.Linear(784, 512, kernel_init=jaxinit.get("Xavier"), rngs=rngs),
    nnx.relu,
    nnx.Linear(512, 10, kernel_init=jaxinit.get("Default"), rngs=rngs),
)
measured = mlp.layers[0].kernel[...].std()
print(f"nnx MLP: std {measured:.5f} (Xavier's is {(2 / (784 + 512)) ** 0.5:.5f})")

# %% [markdown]
# ## Upsampling a photograph with a `ConvTranspose`

# %%
upsample = nn.ConvTranspose(3, **jaxinit.bilinear_upsampling(4))
large, _ = upsample.init_with_output(key, photo)
error = abs(large - jax.image.resize(photo, large.shape, "linear"))[:, 2:-2, 2:-2].max()
print(f"Upsampled to {large.shape[1:3]}: {error:.1e} from jax.image.resize, inside the border")

# %% [markdown]
# ## The same weights as JAX's, sooner

# %%
shape = (4096, 4096)
jax_init = jax.jit(jax.nn.initializers.truncated_normal(0.02), static_argnums=1)
difference = abs(vit_init(key, shape) - jax_init(key, shape)).max() / 0.02
ours, theirs = (
    1e3 * min(timeit.repeat(lambda f=f: f(key, shape).block_until_ready(), number=1, repeat=7))
    for f in (vit_init, jax_init)
)
print(f"4096×4096: jaxinit {ours:.1f} ms, jitted JAX {theirs:.1f} ms, {difference:.0e} σ apart")
