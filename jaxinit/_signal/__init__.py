"""Measuring a forward and backward pass."""
