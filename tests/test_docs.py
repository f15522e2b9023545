import re
import typing
from pathlib import Path

import pytest
from matplotlib import pyplot

import jaxinit
from tests.helpers import nnx

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks_run_and_links_resolve(page):
    text, names = page.read_text(), {"__name__": page.stem}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        if nnx is not None or "nnx" not in block:
            exec(compile(block, page.name, "exec"), names)
    pyplot.close("all")
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / target).exists(), target


def test_every_public_name_is_documented():
    manual = "\n".join(page.read_text() for page in PAGES)
    for module in (jaxinit, jaxinit.schemes):
        for name in module.__all__:
            assert re.search(rf"`(jaxinit\.|schemes\.)?{name}\b", manual), name
            value = getattr(module, name)
            assert value.__doc__ or typing.get_origin(value), name
