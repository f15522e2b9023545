import doctest
import inspect
import pydoc
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from matplotlib import pyplot

import jaxinit
from tests.helpers import nnx

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks_run_and_links_resolve(page, capsys):
    """A block of text right after a block of code is what that prints, with `...` for any part."""
    text, names = page.read_text(), {"__name__": page.stem}
    for block, shown in re.findall(
        r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", text, re.DOTALL
    ):
        if (nnx is None and "nnx" in block) or ("haiku" in block and not find_spec("haiku")):
            continue
        exec(compile(block, page.name, "exec"), names)
        printed = capsys.readouterr().out
        assert not shown or doctest.OutputChecker().check_output(
            shown, printed, doctest.ELLIPSIS
        ), printed
    pyplot.close("all")
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / target).exists(), target


def test_every_public_name_is_documented():
    manual = "\n".join(page.read_text() for page in PAGES)
    for module in (jaxinit, jaxinit.schemes):
        for name in module.__all__:
            assert re.search(rf"`(jaxinit\.|schemes\.)?{name}\b", manual), name


@pytest.mark.parametrize("module", [jaxinit, jaxinit.schemes])
def test_docstrings_are_complete(module):
    for name in module.__all__:
        value = getattr(module, name)
        if callable(value) and value.__module__.startswith("jaxinit"):
            assert "Examples:" in value.__doc__, name
        if inspect.isfunction(value):
            assert "Returns:" in value.__doc__, name
            assert all(
                f"{each}:" in value.__doc__ for each in inspect.signature(value).parameters
            ), name


def test_help_shows_only_the_docstring():
    for value in (jaxinit.zeros, jaxinit.schemes.pytorch):
        text = pydoc.render_doc(value)
        assert "Examples:" in text and len(text.splitlines()) < 30
    assert "pytorch() -> 'Preset'\n" in pydoc.plain(text)
