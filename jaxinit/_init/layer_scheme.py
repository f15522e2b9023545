"""What a class from `with_init` does to each new layer."""

import contextlib
import inspect
import sys
from collections.abc import Collection, Iterator

import jax

from jaxinit._base.compat import at_top_level
from jaxinit._base.types import Leaf, PyTree
from jaxinit._frameworks.known import OWN_SCHEME
from jaxinit._frameworks.pytree import Example, KeySource, Model
from jaxinit._frameworks.tables import is_flaxs
from jaxinit._init.deferral import Deferral, Deferred, Eager
from jaxinit._init.draws import redrawn
from jaxinit._init.planning import Plan, Task, described, planned
from jaxinit._init.promises import program_of
from jaxinit._initializers.base import NamedInitializer
from jaxinit._jaxpr.walk import Evaluator
from jaxinit._rules.rules import Step
from jaxinit._sampling.chunks import is_free
from jaxinit._sampling.program import typed_key


class LayerScheme:
    """Puts off a layer's own draws, so that those which the scheme replaces never run."""

    def __init__(self, steps: tuple[Step, ...]) -> None:
        self._task = Task(steps)

    @contextlib.contextmanager
    def starting(self, layer: type, settings: PyTree, key: Leaf) -> Iterator[None]:
        # A user's code could keep a deferred array where nothing would replace it.
        may_defer = (
            at_top_level()
            and isinstance(key, jax.Array)
            and is_free(key)
            and not jax.debug_key_reuse.value
            and _is_flaxs_own(layer)
            and not any(map(_may_be_users_code, jax.tree.leaves(settings, is_leaf=callable)))
        )
        if not may_defer:
            yield
            return
        deferral = Deferral(Eager.ALL, effects=True)
        deferral.take_every_draw(key)
        with deferral.running():
            yield
        deferral.is_finished = True

    def __call__(
        self, model: Model, new: Collection[int], key: KeySource, example: Example | None,
        whole: bool,
    ) -> dict[int, Leaf]:  # fmt: skip
        parameters = [
            p for p in described(model, self._task, example) if model.is_separate or p.index in new
        ]
        # Another method than __call__ may make only some of the parameters that the scheme is for.
        plan = planned(model, parameters, self._task, key.like, partial=not whole)
        draws = [draw for draw in plan.draws if draw.parameter.index in new]
        plan = Plan(
            [],
            draws,
            [(scale, kernel) for scale, kernel in plan.norms if kernel.index in new],
            {index: load for index, load in plan.loads.items() if index in new},
        )
        is_random = any(draw.program.random for draw in draws) or any(
            load.grown_axis is not None for load in plan.loads.values()
        )
        drawn = redrawn(model, plan, typed_key(key.take()) if is_random else None)
        return _own_start(model, drawn.keys()) | drawn


def _is_flaxs_own(layer: type) -> bool:
    """A class from a transform, such as `nn.vmap`, only claims to lie in one of Flax's modules."""
    base = next(cls for cls in layer.__mro__ if OWN_SCHEME not in vars(cls))
    return is_flaxs(base) and getattr(sys.modules[base.__module__], base.__name__, None) is base


def _may_be_users_code(setting: object) -> bool:
    if isinstance(setting, NamedInitializer):
        return bool(setting.recipe.user_functions())
    if inspect.isroutine(setting) or inspect.isclass(setting):
        return not str(getattr(setting, "__module__", "")).startswith(("jax.", "flax.", "numpy"))
    return callable(setting)


def _own_start(model: Model, replaced: Collection[int]) -> dict[int, Leaf]:
    """The other deferred leaves. One operation at a time, they round as in a direct call."""
    left = {
        index: leaf.promise
        for index, leaf in enumerate(model.leaves)
        if isinstance(leaf, Deferred) and leaf.deferral.is_finished and index not in replaced
    }
    jaxpr, sources = program_of(list(left.values()))
    return dict(zip(left, Evaluator().walk(jaxpr, [s.value for s in sources]), strict=True))
