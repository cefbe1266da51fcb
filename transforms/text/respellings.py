"""Find the values that a label set lacks although it has them in another spelling."""

import pyarrow as pa
import pyarrow.compute as pc

from recordmill.transforms.kernels.arrays import is_list
from recordmill.transforms.text.ids import as_texts
from recordmill.transforms.text.vocabulary import Vocabulary

MOST_LABELS = 1000
"""More values than this are labels only if their name says so."""


def bare_labels(labels: pa.Array) -> pa.Array:
    """Return labels without what two files often spell differently: case, spaces, quotes and a final full stop."""
    joined = pc.replace_substring_regex(labels, r"""[\s\pZ"'`‘’“”]+""", "")
    return pc.replace_substring(pc.utf8_lower(pc.utf8_upper(pc.replace_substring_regex(joined, r"\.$", ""))), "ß", "ss")


def respelled(values: pa.Array, vocabulary: Vocabulary) -> list[str]:
    """Return the different values that are no label of the vocabulary, but nearly equal one."""
    while is_list(values.type):
        values = values.flatten()
    texts = pc.unique(as_texts(values.drop_null(), vocabulary.options)[0])
    near = texts.filter(pc.is_in(bare_labels(texts), bare_labels(vocabulary.tokens)))
    return near.filter(pc.invert(pc.is_in(near, vocabulary.tokens))).to_pylist()
