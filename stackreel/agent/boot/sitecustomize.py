"""`stackreel run` puts this folder on PYTHONPATH. Any Python may come here, so the syntax is the oldest."""

import os
import sys


def _load_agent(folder):  # type: ignore[no-untyped-def]
    from importlib.machinery import ModuleSpec, SourceFileLoader

    name = "_stackreel_agent"
    loader = SourceFileLoader(name, os.path.join(folder, "__init__.py"))
    package = sys.modules[name] = type(sys)(name)
    package.__spec__ = ModuleSpec(name, loader, is_package=True)
    package.__path__ = [folder]
    loader.exec_module(package)


def _boot():  # type: ignore[no-untyped-def]
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    sys.path_importer_cache.pop(here, None)
    try:
        if sys.version_info >= (3, 12) and "_stackreel_agent" not in sys.modules:
            _load_agent(os.path.dirname(here))  # type: ignore[no-untyped-call]
    finally:
        # Hand over to the program's own sitecustomize. If it has none, `site` expects this ImportError.
        _this_module = sys.modules.pop("sitecustomize")
        __import__("sitecustomize")


_boot()  # type: ignore[no-untyped-call]
