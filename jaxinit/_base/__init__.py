"""What every part shares: types, argument checks, configs, the registry, and JAX's versions."""
