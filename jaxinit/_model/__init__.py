"""What a parameter is, the rules that choose its initializer, and whole-model initialization."""
