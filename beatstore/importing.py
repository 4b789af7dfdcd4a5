"""Loading a large module at the moment when it is first needed."""

import gc
import importlib
import sys
from types import ModuleType


def load(name: str) -> ModuleType:
    """With the collector off meanwhile: an import makes no garbage, and collecting would be a tenth of its time."""
    if name in sys.modules:
        return importlib.import_module(name)  # which waits if another thread is still at it
    was_on = gc.isenabled()
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        if not gc.get_freeze_count():  # unless the application has frozen objects of its own
            gc.freeze()
            gc.unfreeze()  # which makes the new objects old, or the next two collections would walk them after all
        if was_on:
            gc.enable()
