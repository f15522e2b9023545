"""The tuned code: random bits, quantiles, rounding and Haar matrices. Knows nothing of Flax."""
