"""The user's `__main__`, here and in the children that `multiprocessing` spawns."""

from __future__ import annotations

import builtins
import sys

from . import imports, sources

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

# Unpickling runs this in a spawned child, which has never heard of the driver.
_BOOTSTRAP = """
import sys
sys.path.insert(0, folder)
from _thaw import imports, main_module
imports.withdraw_driver()
main_module.load_in_child(name, content, preparation)
"""


def install(name: str = "__main__", **attributes: object) -> ModuleType:
    module = type(sys)(name)
    vars(module).update(__annotations__={}, __builtins__=builtins, **attributes)
    sys.modules["__main__"] = sys.modules[name] = module
    return module


def install_fileless(source: sources.Source, name: str = "__main__") -> ModuleType:
    """A spawned child would read `__file__`, which is only a name here, so it is sent the code instead."""

    def send_code_to_children(spawn: Any) -> None:
        prepare = spawn.get_preparation_data

        def prepare_with_code(process_name: str) -> dict[str, object]:
            preparation: dict[str, object] = prepare(process_name)
            if preparation.get("init_main_from_path") == source.name:
                del preparation["init_main_from_path"]
                preparation["thaw_main"] = _Courier(source, preparation.copy())
            return preparation

        spawn.get_preparation_data = prepare_with_code

    sources.register_fileless(source)
    imports.when_imported("multiprocessing.spawn", send_code_to_children)
    return install(name, __loader__=source, __file__=source.name, __cached__=None)


class _Courier:
    def __init__(self, source: sources.Source, preparation: dict[str, object]) -> None:
        self._scope = {
            "folder": imports.DRIVER_FOLDER,
            "name": source.name,
            "content": source.content,
            "preparation": preparation,
        }

    def __reduce__(self) -> tuple[object, ...]:
        return exec, (_BOOTSTRAP, self._scope)


def load_in_child(name: str, content: bytes, preparation: dict[str, object]) -> None:
    sys.modules["multiprocessing.spawn"].prepare(preparation)
    source = sources.Source(name, content)
    exec(source.compile(), vars(install_fileless(source, "__mp_main__")))
