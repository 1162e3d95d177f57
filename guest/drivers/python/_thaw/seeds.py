"""Gives a copy of an interpreter random numbers of its own, from each generator that the code has not seeded."""

from __future__ import annotations

import gc
import os
import sys

from . import imports

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MARK = "_thaw_is_seeded"


class Seeds:
    def __init__(self) -> None:
        self._drawn: set[int] = set()  # The entropy that NumPy's generators have taken from the system.
        self._numpy_is_seeded = False
        imports.when_imported("random", _watch_random)
        imports.when_imported("numpy.random", self._watch_numpy)

    def renew(self) -> None:
        modules = sys.modules
        plain = getattr(modules.get("random"), "Random", ())
        bits = getattr(modules.get("numpy.random"), "BitGenerator", ())
        # Frozen before the fork, and so hidden from `gc`.
        shared: list[Any] = [getattr(modules.get("random"), "_inst", None)]
        for each in shared + gc.get_objects():
            if type(each) is plain and not getattr(each, _MARK, False):
                each.seed()
            elif issubclass(type(each), bits) and _entropy_of(each) in self._drawn:
                each.state = type(each)().state
        if bits and not self._numpy_is_seeded:
            modules["numpy.random"].seed()
        if "_ssl" in modules:
            modules["_ssl"].RAND_add(os.urandom(32), 32)

    def _watch_numpy(self, module: Any) -> None:
        draw = module.bit_generator.randbits

        def draw_and_note(count: int) -> int:
            entropy: int = draw(count)
            self._drawn.add(entropy)
            return entropy

        def note(is_seeded: bool) -> None:
            self._numpy_is_seeded = is_seeded

        module.bit_generator.randbits = draw_and_note
        module.seed = _noting(module.seed, note)
        module.set_state = _noting(module.set_state, note)


def _entropy_of(generator: Any) -> int | None:
    entropy = getattr(generator._seed_seq, "entropy", None)
    return entropy if isinstance(entropy, int) else None


def _noting(function: Any, note: Any) -> Any:
    def call(*args: object, **kwargs: object) -> Any:
        note(any(value is not None for value in (*args[:1], *kwargs.values())))
        return function(*args, **kwargs)

    return imports.standard("functools").wraps(function)(call)


def _watch_random(module: Any) -> None:
    seed, set_state = module.Random.seed, module.Random.setstate
    wraps = imports.standard("functools").wraps

    def seed_and_note(self: Any, a: object = None, version: int = 2) -> None:
        seed(self, a, version)
        setattr(self, _MARK, a is not None)

    def set_state_and_note(self: Any, state: object) -> None:
        set_state(self, state)
        setattr(self, _MARK, True)

    module.Random.seed, module.Random.setstate = wraps(seed)(seed_and_note), wraps(set_state)(set_state_and_note)
    module.seed, module.setstate = module._inst.seed, module._inst.setstate
