"""Rules and presets, who gets which initializer, and the plan of each draw."""
