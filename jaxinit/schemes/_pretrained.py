"""Starting from a checkpoint."""

from jaxinit._base.config import Call
from jaxinit._base.types import Globs, PyTree
from jaxinit._frameworks import adapter_for
from jaxinit._rules.checkpoint import Checkpoint, arrays_of
from jaxinit._rules.globs import globs
from jaxinit._rules.rules import Preset, Pretrained


def pretrained(
    variables: PyTree, *, grow: Globs | None = None, unused: Globs | None = None
) -> Preset:
    """Give every variable that no earlier step claims its value from a checkpoint, by path.

    That includes batch statistics. Values take the model's dtype and sharding, and nothing is drawn
    for them. What lies under the glob of an earlier rule is neither missing nor left over.

    Args:
        variables: What Orbax, `flax.serialization` or `nnx.state` gives, any pytree, or a flat dict
            of paths, with NumPy or JAX arrays.
        grow: The paths of tables that may have become longer. Old entries stay. New ones are drawn
            around the old ones' mean, with 10⁻⁵ of their variance, so predictions barely move.
        unused: The paths in the checkpoint that may be left over.

    Returns:
        A preset, which has no config.

    Raises:
        ValueError: When it is applied, listing all that is missing, misshapen or left over.

    Examples:
        >>> import flax.linen as nn
        >>> old = {"embedding": jnp.array([[1.0], [3.0]])}
        >>> scheme = jaxinit.schemes.pretrained(old, grow="embedding")
        >>> new = jaxinit.init(nn.Embed(3, 1), jax.random.key(0), jnp.arange(1), scheme=scheme)
        >>> [round(x, 1) for x in new["params"]["embedding"].ravel().tolist()]
        [1.0, 3.0, 2.0]

    Reference: [Hewitt, 2021](https://nlp.stanford.edu/~johnhew/vocab-expansion.html).
    """
    arrays = dict(arrays_of(adapter_for(variables).as_stored(variables)))
    if not arrays or isinstance(variables, str | bytes):
        raise TypeError(
            f"pretrained needs a checkpoint's arrays, got a {type(variables).__name__} with none. "
            "Restore it first, as with Orbax or flax.serialization.msgpack_restore."
        )
    checkpoint = Checkpoint(arrays, globs("grow", grow), globs("unused", unused))
    return Pretrained(Call("pretrained", pretrained, {}), checkpoint.claim, checkpoint=checkpoint)
