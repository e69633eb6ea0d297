"""A disk cache for machine code, which any relevant edit or upgrade invalidates.

Numba's own cache checks only the file that defines a function, although the machine code also
contains callees and constants from other files.
"""

import hashlib
import pickle
import re
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
import scipy
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_IMPORT_PATTERN = re.compile(rb"(?:from|import) pymc_geodesic\.(\w+)")


def compute_source_digest(module: str) -> str:
    """Return a digest of the layer containing ``module`` and of its transitive imports."""
    return _compute_layer_digest(*module.split(".")[1:2])


@cache
def _compute_layer_digest(*roots: str) -> str:
    layers, pending = set(), list(roots)
    while pending:
        if (layer := pending.pop()) not in layers:
            layers.add(layer)
            pending += _scan_layer(layer)[1]
    # SciPy's build determines the width of the integers that are passed to BLAS.
    digest = hashlib.sha256(repr((numba.__version__, scipy.show_config("dicts"))).encode())
    for layer in sorted(layers):
        digest.update(_scan_layer(layer)[0])
    return digest.hexdigest()[:12]


@cache
def _scan_layer(layer: str) -> tuple[bytes, set[str]]:
    """Return the digest of a layer's source, and the layers that it imports."""
    paths = sorted((_PACKAGE_DIRECTORY / layer).rglob("*.py"))
    source = b"".join(path.read_bytes() for path in paths)
    imports = {name.decode() for name in _IMPORT_PATTERN.findall(source)}
    return hashlib.sha256(source).digest(), imports


class SourceDigestCache(FunctionCache):
    """Stores each overload in a file that is named after its signature and the source digest.

    Numba's shared index is not used, since processes that update it concurrently can assign one
    file to two signatures. Raises `RuntimeError` if no cache directory is writable.
    """

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        # The source is read on import, since it may have been replaced by the time of a first call.
        self._prefix = f"{self._impl.filename_base}.{compute_source_digest(function.__module__)}"

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Cached code needs Numba's runtime, but none of the registries that a compilation imports.
        rtsys.initialize(context)
        try:
            data = self._get_path(signature, context.codegen()).read_bytes()
        except OSError:
            return None
        try:
            return self._impl.rebuild(context, pickle.loads(data))
        # Loading a corrupt pickle can raise almost any exception.
        except Exception as error:
            warnings.warn(
                f"A file in the cache of compiled code is damaged ({type(error).__name__}), so the "
                f"code is recompiled. If this recurs, delete the directory {self.cache_path}.",
                stacklevel=1,
            )
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if not self._impl.check_cachable(result):
            return
        # A full disk only makes the next process recompile, so it is not an error.
        with suppress(OSError):
            self._impl.locator.ensure_cache_path()
            for path in Path(self.cache_path).glob(f"{self._impl.filename_base}.*.nb[ic]"):
                if not path.name.startswith(self._prefix):
                    path.unlink(missing_ok=True)
            # This renames a temporary file, so no other process reads a partial one.
            with self._cache_file._open_for_write(
                self._get_path(signature, result.codegen)
            ) as file:
                file.write(dumps(self._impl.reduce(result)))

    def _get_path(self, signature: Any, codegen: Any) -> Path:
        key = hashlib.sha256(repr(self._index_key(signature, codegen)).encode()).hexdigest()[:16]
        return Path(self.cache_path, f"{self._prefix}.{key}.nbc")
