"""Installs fencepool as PyTorch is imported. `python -m fencepool_torch` puts this on the path."""

import json
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType


class AfterTorch:
    """A finder that leaves the finding to the others, and adds a step to PyTorch's loader."""

    searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch" or self.searching:
            return None
        self.searching = True
        try:
            spec = find_spec(name)
        finally:
            self.searching = False
        # A child may run another environment's Python.
        if spec is None or spec.loader is None or find_spec("fencepool_torch") is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_install(module: ModuleType) -> None:
            execute(module)
            import fencepool_torch

            sys.meta_path.remove(self)
            try:
                fencepool_torch.install(**json.loads(os.environ["FENCEPOOL_TORCH"]))
            except RuntimeError as error:
                # Libraries catch a failed `import torch`, and PyTorch cannot be imported twice.
                sys.exit(str(error))

        spec.loader.exec_module = execute_and_install  # type: ignore[method-assign]
        return spec


def run_the_hidden_one() -> None:
    """Python runs only the first `sitecustomize` on its path."""
    here = os.path.dirname(__file__)
    spec = PathFinder.find_spec("sitecustomize", [folder for folder in sys.path if folder != here])
    if spec and spec.loader:
        spec.loader.exec_module(module_from_spec(spec))


if "FENCEPOOL_TORCH" in os.environ:
    sys.meta_path.insert(0, AfterTorch())
run_the_hidden_one()
