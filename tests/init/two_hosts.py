"""One of two processes that initialize a model together. test_init.py starts them."""

import sys

import flax.linen as nn
import jax
import numpy as np

import jaxinit


def main(port, process):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, process, cluster_detection_method="deactivate", coordinator_bind_address=address
    )

    def model(boxed):
        return nn.Dense(8, kernel_init=boxed(nn.initializers.normal()))

    x = np.ones(8, "f4")
    for scheme in (None, "pytorch"):
        alone = jaxinit.init(model(lambda init: init), jax.random.key(0), x, scheme=scheme)
        for axis_type in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
            with jax.set_mesh(jax.make_mesh((4,), ("x",), (axis_type,))):
                sharded = model(lambda init: nn.with_partitioning(init, (None, "x")))
                together = jaxinit.init(sharded, jax.random.key(0), x, scheme=scheme)
            assert together["params"]["kernel"].value.addressable_shards[0].data.shape == (8, 2)
            for got, expected in zip(*map(jax.tree.leaves, (together, alone)), strict=True):
                assert not got.is_fully_addressable
                for shard in got.addressable_shards:
                    np.testing.assert_array_equal(shard.data, np.asarray(expected)[shard.index])
    print("shards match")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
