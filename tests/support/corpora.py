"""Random texts, and a plain Python reference for the words and n-grams that `near_dedupe` compares."""

import json
import re
import unicodedata

_ALONE = ("CJK UNIFIED", "CJK COMPATIBILITY IDEOGRAPH", "HIRAGANA", "KATAKANA", "HENTAIGANA", "IDEOGRAPHIC")
_ALONE += ("THAI ", "LAO ", "KHMER ", "MYANMAR ")
ENGLISH = [first + second + third for first in "bcdfghklmnprstvw" for second in "aeiou" for third in ("", "n", "rk")]
ENGLISH += [first + second for first in ENGLISH[:60] for second in ENGLISH[60:120]]
CHINESE = [chr(point) for point in range(0x4E00, 0x4E00 + 3000)]


_SYMBOL_IN_ARITHMETIC = re.compile(r"[.,:](?=[0-9])|(?<=[0-9])!|!(?==)")


def _is_symbol(text, at):
    character, category = text[at], unicodedata.category(text[at])
    if character in ".,:!?;'\"":
        return bool(_SYMBOL_IN_ARITHMETIC.match(text, at))
    return category[0] in "PS" and (character.isascii() or category not in ("Po", "Pi", "Pf"))


def words_of(text, symbols=False):
    words, last, text = [], None, unicodedata.normalize("NFKC", text).lower()
    for at, character in enumerate(text):
        category = unicodedata.category(character)[0]
        if category == "M" and last:
            words[-1] += character
        elif symbols and _is_symbol(text, at):
            words.append(character)
            last = "alone"
        elif category not in "LN":
            last = None
        else:
            kind = "alone" if unicodedata.name(character, "").startswith(_ALONE) else "letter"
            if kind == last == "letter":
                words[-1] += character
            else:
                words.append(character)
            last = kind
    return words


def grams_of(text, size, symbols=False):
    words = words_of(text, symbols)
    return {tuple(words[at : at + size]) for at in range(max(len(words) - size, 0) + 1)} if words else set()


def jaccard(first, second, size=5):
    first, second = (grams_of(text, size, symbols=len(words_of(text)) < 20) for text in (first, second))
    return len(first & second) / len(first | second)


def text_of(random, length):
    return " ".join(random.choices(ENGLISH, k=length))


def texts_source(mill, name, texts, first_id=0):
    rows = [json.dumps({"id": index, "text": text}) + "\n" for index, text in enumerate(texts, first_id)]
    mill.write(name, "".join(rows))
    return {"format": "jsonl", "path": name}


def dropped_of(built):
    """Return the rows of `dropped/`, from the files that the manifest lists."""
    paths = [built.folder / path for path in built.manifest["dropped_files"]]
    assert paths == sorted(built.folder.glob("dropped/*"))
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]
