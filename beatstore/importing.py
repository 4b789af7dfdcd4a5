"""Loading a large module at the moment when it is first needed."""

import gc
import importlib
from types import ModuleType


def load(name: str) -> ModuleType:
    """With the collector off meanwhile: an import makes no garbage, and collecting would be a tenth of its time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        if was_on:
            gc.enable()
