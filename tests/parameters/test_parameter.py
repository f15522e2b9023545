import flax.linen as nn
import numpy as np
import pytest

import jaxinit
from jaxinit import Layout

pytestmark = pytest.mark.usefixtures("standard_promotion")


def test_a_bias_has_its_kernels_sizes():
    layer = nn.Conv(8, (3, 5), 2, feature_group_count=2)
    for p in jaxinit.describe(layer, np.ones((1, 9, 9, 6), "f4")):
        assert (p.kernel_area, p.inputs, p.outputs, p.groups, p.copies) == (15, 6, 8, 2, 1)
        assert (p.fan_in, p.fan_out) == (45, 15) and "fan_in=45" in repr(p)


def test_a_layout_names_each_axis_once():
    with pytest.raises(ValueError, match="each axis once"):
        Layout("kernel", in_axis=1, out_axis=-1).resolved((3, 4))
