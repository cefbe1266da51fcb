"""Checks for optional dependencies."""

from importlib.util import find_spec

from recordmill.schemas.errors import SpecError

MODULES = {
    "tensorflow": ["tensorflow"],
    "huggingface": ["tokenizers"],
    "chat": ["tokenizers", "jinja2"],
    "sentencepiece": ["sentencepiece"],
    "jieba": ["rjieba"],
    "images": ["PIL"],
    "audio": ["soundfile", "soxr"],
    "gcp": ["gcsfs"],
    "s3": ["s3fs"],
    "torch": ["torch"],
    "arrayrecord": ["array_record"],
    "dask": ["distributed"],
}
"""The top-level modules that each extra provides."""


def require_extra(extra: str, purpose: str) -> None:
    """Raise a `SpecError` with the install command unless an extra is installed. Nothing is imported.

    Args:
        extra: A key of `MODULES`.
        purpose: What needs it, as the subject of the message, such as "a gs:// path".
    """
    if missing := [module for module in MODULES[extra] if find_spec(module) is None]:
        raise SpecError(
            f"{purpose} needs {missing[0]}, which is not installed. Install it with: pip install 'recordmill[{extra}]'"
        )
