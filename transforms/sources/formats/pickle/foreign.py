"""What looks like a pickle of data but is not read as one is named here for what it is."""

import re

from recordmill.schemas.errors import excerpt

_SAVE_AGAIN = "and save the data with pickle.dump or numpy.savez"
_JOBLIB = f"joblib.dump, whose files are not pickles; load it with joblib.load, {_SAVE_AGAIN}"
_TORCH = (
    f"was written by torch.save, whose files are not plain pickles; load it with torch.load, turn its tensors into "
    f"arrays, {_SAVE_AGAIN}"
)
_BY_FIRST_BYTES = {
    rb"\x78[\x01\x5e\x9c\xda]": f"is zlib data, most likely from {_JOBLIB}",
    rb"\x04\x22\x4d\x18": f"is LZ4 data, most likely from {_JOBLIB}",
    rb"ZF0x": f"was written by {_JOBLIB}",
    rb"PK\x03\x04.{26}[^\0]{0,255}?/data\.pkl": _TORCH,
    rb"\x80.(\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19": _TORCH,
    rb"PK\x03\x04.{26}[^\0]{0,255}?\.npy": "is NumPy's .npz; use `format: npz`",
    rb"PK\x03\x04": "is a zip archive; name the pickles in it with `members`",
    rb"\x93NUMPY": "is NumPy's .npy; read it with `format: files` and a `load` step with `as: npy`",
}
_BY_MODULE = {"scipy.sparse.": "a SciPy sparse matrix", "torch.": "a PyTorch tensor"}


class OtherFormat(Exception):
    """No unpickler can read the file, trusted or not. The message follows the file's name."""


def check_head(head: bytes) -> None:
    """Raise `OtherFormat` if a file's first bytes are those of a format that is often taken for a pickle."""
    for pattern, message in _BY_FIRST_BYTES.items():
        if re.match(pattern, head, re.DOTALL):
            raise OtherFormat(message)


def check_module(module: str) -> None:
    """Raise `OtherFormat` for the module of joblib's array marker, after which the bytes are no pickle's."""
    if module.endswith(("joblib.numpy_pickle", "joblib.numpy_pickle_compat")):
        raise OtherFormat(f"was written by {_JOBLIB}")


def explain_refusal(name: str) -> str:
    """Say what a global that is not allowed stands for, and what the user can do."""
    trust = "to run the file's code, if you trust it, set `trusted: true`"
    for prefix, kind in _BY_MODULE.items():
        if name.startswith(prefix):
            return (
                f"the pickle holds {kind} ({excerpt(name, 200)}), which is not read safely; "
                f"save it as a NumPy array or, {trust}"
            )
    return (
        f"the pickle asks for {excerpt(name, 200)}, which is not among the plain, NumPy and pandas types that are "
        f"read safely; {trust}"
    )
