"""Globs over paths."""

import fnmatch
from collections.abc import Iterable

from jaxinit._base.arguments import several
from jaxinit._base.types import Globs


def globs(name: str, value: Globs | None) -> tuple[str, ...]:
    if not all(isinstance(glob, str) for glob in several(value)):
        raise TypeError(
            f"{name} must be a glob such as 'head/*', or a list of them, got {value!r}."
        )
    return several(value)


def matches(path: str, patterns: Iterable[str]) -> bool:
    """Whether a path fits one of the globs, in which `*` also crosses `/`."""
    return any(path == glob or fnmatch.fnmatchcase(path, glob) for glob in patterns)
