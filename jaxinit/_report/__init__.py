"""Tables, diagnostics and plots."""
