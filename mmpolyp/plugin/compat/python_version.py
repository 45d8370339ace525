"""Fixes for incompatibilities with Python versions newer than OpenMMLab's last releases."""

import pkgutil
import warnings
from importlib.abc import Loader
from importlib.util import find_spec


def find_loader(name: str) -> Loader | None:
    """Return the loader of a module, or None if it is not installed.

    Python 3.14 removed ``pkgutil.find_loader``, which mmengine calls to build any optimiser.
    """
    spec = find_spec(name)
    return spec.loader if spec else None


vars(pkgutil).setdefault('find_loader', find_loader)
# LaTeX in these packages' docstrings causes invalid-escape warnings on Python 3.12 and later.
warnings.filterwarnings(
    'ignore', category=SyntaxWarning, module=r'(.*[/\\])?mm(cls|det|pretrain|selfsup)[/\\.]'
)
