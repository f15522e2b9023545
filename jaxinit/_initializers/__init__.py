"""The initializer protocol, the registry, and one file a family. Knows nothing of Flax."""
