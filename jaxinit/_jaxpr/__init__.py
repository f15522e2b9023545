"""Walking, comparing and rewriting the programs that JAX traces."""
