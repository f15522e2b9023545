import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib import pyplot
from scipy import stats

import jaxinit
from tests.helpers import KEY

pytestmark = pytest.mark.usefixtures("standard_promotion")


def test_plot_draws_the_exact_density_and_bounds():
    _, ax = pyplot.subplots()
    init = jaxinit.scaled(jaxinit.trunc_normal(1, 0.5, -1, 2), -2)
    assert jaxinit.plot([init, jax.nn.initializers.normal()], (300, 300), ax=ax) is ax.figure
    density, *bounds = ax.lines
    x, y = density.get_data()
    np.testing.assert_allclose(y[1:-1], stats.truncnorm.pdf(x[1:-1], -2, 1, -2, 1))
    assert sorted(line.get_xdata()[0] for line in bounds) == [-4, -1]
    assert len(ax.patches) == 2


def test_plot_shows_taps_and_singular_values():
    (taps,) = jaxinit.plot(jaxinit.bilinear(), (3, 3, 2, 2)).axes[0].lines
    assert taps.get_ydata().tolist() == [0.5, 1, 0.5]
    for init in (jaxinit.orthogonal(2), jax.nn.initializers.orthogonal(2)):
        (values,) = jaxinit.plot(init, (9, 5)).axes[0].lines
        np.testing.assert_allclose(values.get_ydata(), [2] * 5, rtol=1e-5)


def test_without_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install"):
        jaxinit.plot(jaxinit.normal(), (4, 4))


def test_plot_shows_jaxs_own_bfloat16():
    init = jax.nn.initializers.normal(1.0)
    (stairs,) = jaxinit.plot(init, (300, 300), dtype="bfloat16").axes[0].patches
    assert stairs.get_data().edges[-1] == float(init(KEY, (300, 300), jnp.bfloat16).max())


def test_a_normals_density():
    (density,) = jaxinit.plot(jaxinit.normal(2, mean=1), (50, 50)).axes[0].lines
    np.testing.assert_allclose(density.get_ydata(), stats.norm.pdf(density.get_xdata(), 1, 2))


def test_labels_stay_text():
    figure = jaxinit.plot({"_mine": jaxinit.orthogonal(), "\x1b": jaxinit.orthogonal()}, (4, 4))
    assert [t.get_text() for t in figure.axes[0].get_legend().get_texts()] == ["_mine", "\\x1b"]


def test_a_bilinear_kernel_shows_its_channels():
    both = [jaxinit.bilinear(), jaxinit.bilinear_filler()]
    own, filler = (
        p.images[0].get_array() for p in jaxinit.plot(both, (4, 4, 3, 3)).axes[1].child_axes
    )
    np.testing.assert_allclose(own, 4 * np.eye(3))
    np.testing.assert_allclose(filler, np.full((3, 3), 4))


def test_a_histogram_survives_a_spike():
    weights = np.random.default_rng(0).normal(size=(200, 200)) * (np.arange(200) < 20)
    axis = jaxinit.plot(weights).axes[0]
    assert [text.get_text() for text in axis.texts] == ["90% at 0"]
    assert axis.patches[0].get_data().values.max() == pytest.approx(
        0.1 * stats.norm.pdf(0), rel=0.25
    )


def test_a_models_weights_are_pooled_by_kind():
    block = {"up": {"kernel": np.eye(4), "bias": np.ones(4)}, "down": {"kernel": np.ones((4, 2))}}
    legend = jaxinit.plot({"params": {f"block_{i}": block for i in range(6)}}).axes[0].get_legend()
    assert [t.get_text() for t in legend.get_texts()] == [
        "block_*/down/kernel",
        "block_*/up/kernel",
    ]
