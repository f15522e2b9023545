"""Fit the coefficients in jaxinit/_sampling/quantiles.py, and print them."""

import numpy as np
from numpy.polynomial.polynomial import polyval, polyvander
from scipy.special import erf, erfinv


def fit_rational(x, y, weight, top, bottom):
    """Return P and Q, lowest power first, that nearly minimize max |weight · (P/Q − y)|."""
    span = x.max()
    p_basis, q_basis = polyvander(x / span, top), polyvander(x / span, bottom)
    system = np.hstack([p_basis, -y[:, None] * q_basis[:, 1:]])
    denominator, emphasis = np.ones_like(x), np.ones_like(x)
    for _ in range(60):
        # Dividing by the last Q undoes the linearization; Lawson's emphasis levels the error.
        rows = weight * np.sqrt(emphasis) / denominator
        solution = np.linalg.lstsq(system * rows[:, None], y * rows, rcond=None)[0]
        p, q = solution[: top + 1], np.r_[1.0, solution[top + 1 :]]
        denominator = q_basis @ q
        error = np.abs(weight * (p_basis @ p / denominator - y))
        emphasis = emphasis * (error + 1e-3 * error.max())
        emphasis /= emphasis.max()
    return p / span ** np.arange(top + 1), q / span ** np.arange(bottom + 1)


def report(name, x, y, weight, top, bottom):
    p, q = fit_rational(x, y, weight, top, bottom)
    error = np.abs(weight * (polyval(x, p) / polyval(x, q) - y)).max()
    print(f"# {name}: worst error {error:.1e}")
    for label, coefficients in (("P", p), ("Q", q)):
        print(f"_{name}_{label} = ({', '.join(f'{c:.9g}' for c in coefficients)})")


def main():
    nodes = (1 - np.cos(np.pi * (np.arange(4000) + 0.5) / 4000)) / 2

    v = np.sqrt(1 - nodes)
    report("TWO_SIGMA", nodes, np.sqrt(2) * erfinv(v * erf(np.sqrt(2))) / v, 1.0, 4, 3)

    w = 23.01 * nodes
    v = np.sqrt(1 - 2.0**-w)
    ratio = np.sqrt(2) * erfinv(v) / v
    report("NORMAL", w, ratio, 1 / ratio, 6, 6)


if __name__ == "__main__":
    main()
