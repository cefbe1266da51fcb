"""Packaging the running copy of recordmill as a wheel, for workers that do not have it."""

import base64
import hashlib
import zipfile
from collections.abc import Iterable, Iterator
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import Requirement

from recordmill.schemas.errors import RecordmillError
from recordmill.schemas.manifest import release

_PACKAGES = ("schemas", "transforms", "pipeline", "loaders")
_WHEEL = "Wheel-Version: 1.0\nGenerator: recordmill\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def build_wheel(folder: str, extras: Iterable[str]) -> str:
    """Write a wheel into `folder`, and return its path.

    It holds the files that this process imports, whether from a checkout or from an installed package.
    A worker installs a wheel without its extras, so those that are needed become plain requirements.
    """
    stem = f"recordmill-{release()}"
    requires = "".join(f"Requires-Dist: {requirement}\n" for requirement in requirements(extras))
    files = dict(_package_files())
    files[f"{stem}.dist-info/METADATA"] = (
        f"Metadata-Version: 2.1\nName: recordmill\nVersion: {release()}\n{requires}".encode()
    )
    files[f"{stem}.dist-info/WHEEL"] = _WHEEL.encode()
    record = "".join(f"{name},sha256={_digest(content)},{len(content)}\n" for name, content in files.items())
    files[f"{stem}.dist-info/RECORD"] = f"{record}{stem}.dist-info/RECORD,,\n".encode()
    path = Path(folder, f"{stem}-py3-none-any.whl")
    with zipfile.ZipFile(path, "w") as wheel:
        for name, content in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            wheel.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return str(path)


def requirements(extras: Iterable[str]) -> list[str]:
    """Return the requirements of recordmill and of `extras`.

    Each is pinned to the version installed here, since the graph holds pickled objects of these libraries.
    """
    declared = [Requirement(text) for text in metadata.requires("recordmill") or ()]
    if not declared:
        raise RecordmillError("this installation of recordmill does not list its requirements; install it with pip")
    environments = [{"extra": extra} for extra in ("", *extras)]
    pinned = set()
    for requirement in declared:
        if requirement.marker is None or any(map(requirement.marker.evaluate, environments)):
            name = requirement.name + (f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else "")
            try:
                pinned.add(f"{name}=={metadata.version(requirement.name).partition('+')[0]}")
            except metadata.PackageNotFoundError:
                pinned.add(f"{name}{requirement.specifier}")
    return sorted(pinned)


def _package_files() -> Iterator[tuple[str, bytes]]:
    for package in _PACKAGES:
        spec = find_spec(f"recordmill.{package}")
        assert spec and spec.origin
        root = Path(spec.origin).parent
        for path in sorted(root.rglob("*")):
            relative = path.relative_to(root)
            if path.is_file() and not any(part == "__pycache__" or part.startswith(".") for part in relative.parts):
                yield f"recordmill/{package}/{relative.as_posix()}", path.read_bytes()


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
