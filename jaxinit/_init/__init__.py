"""`init`, `reinit`, `with_init` and `describe`, and what runs a model for them."""
