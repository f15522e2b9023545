"""Users' names in messages."""


def plain(text: object) -> str:
    """Spell out the characters that a terminal would act on."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))
