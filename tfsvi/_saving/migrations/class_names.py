"""The old names of classes, by which pickles look for them."""

import importlib
import sys
import types

# A class's old name, and the module that has it now.
_MOVED_CLASSES = {
    "tfsvi._model.BayesianModel": "tfsvi.model",
}


def add_old_class_names() -> None:
    """Lets `pickle` find each moved class under its old name."""
    for old_name, home in _MOVED_CLASSES.items():
        old_home, name = old_name.rsplit(".", 1)
        module = sys.modules.setdefault(old_home, types.ModuleType(old_home))
        setattr(module, name, getattr(importlib.import_module(home), name))
