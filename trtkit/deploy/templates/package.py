"""A copy of the modules of trtkit that this saved folder needs."""

import sys
import uuid
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType


def import_copy(name: str) -> ModuleType:
    """Import a module of this copy, such as "deploy.saved_model".

    The package gets a name of its own each time, so that one program can load several saved
    folders, or a newer save of the same one.
    """
    spec = ModuleSpec(f"_trtkit_{uuid.uuid4().hex}", loader=None, is_package=True)
    spec.submodule_search_locations = [str(Path(__file__).parent)]
    sys.modules[spec.name] = module_from_spec(spec)
    return import_module(f"{spec.name}.{name}")
