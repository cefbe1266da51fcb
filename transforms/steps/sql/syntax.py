"""Find what an SQL expression reads, and whether it is allowed, from DuckDB's syntax tree."""

import re
from dataclasses import dataclass, field

from recordmill.transforms.steps.sql import rewriting
from recordmill.transforms.steps.sql.functions import SEED
from recordmill.transforms.steps.sql.tree import (
    Node,
    children_of,
    column_of,
    expression_of,
    function_of,
    nodes_in,
    parse,
    to_sql,
)

_CLOCK = {"current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"}
_VOLATILE = _CLOCK | {
    *("ago", "currval", "error", "gen_random_uuid", "get_current_time", "get_current_timestamp", "getenv", "nextval"),
    *("now", "random", "setseed", "setval", "sleep_ms", "stats", "today", "transaction_timestamp", "txid_current"),
    *("uuid", "uuidv4", "uuidv7", "vector_type", "version", "write_log"),
}
_VOLATILE_PREFIXES = ("current_", "pg_")
_REFUSED_CLASSES = {
    "SUBQUERY": "subqueries are not allowed",
    "WINDOW": "window functions are not allowed; use a `window` or `group` step, and list functions",
    "STAR": "* and COLUMNS are not allowed; name the columns",
    "PARAMETER": "parameters are not allowed",
    "POSITIONAL_REFERENCE": "columns go by name, not by position",
}
_ORDERING = {"COMPARE_LESSTHAN", "COMPARE_GREATERTHAN", "COMPARE_LESSTHANOREQUALTO", "COMPARE_GREATERTHANOREQUALTO"}
_ORDERING_FUNCTIONS = {"greatest", "least", "list_sort", "list_reverse_sort", "array_sort", "list_max", "list_min"}
_NUMBER_TYPE = re.compile(r"DOUBLE.*|FLOAT\d*|REAL|DEC(IMAL)?|NUMERIC|U?(TINY|SMALL|BIG|HUGE)?INT(EGER|\d*)|LONG")
_KEEP_NUMBERS = {"trim", "ltrim", "rtrim", "nullif", "OPERATOR_COALESCE"}
_TOO_DEEP = "this SQL is nested too deeply to handle; derive parts of it as columns of their own first"
_PLAIN_SELECT = {"type", "cte_map", "select_list", "from_table", "aggregate_handling"}
_EXTRACTS = {"array_extract", "list_extract", "list_element"}
_HASHED_SEED = (
    "hash(_seed, ...) gives the same or related rows for every seed; use draw instead, as in `draw(user) < 0.1` for a "
    "tenth of the users, or `floor(draw(user) * n)` for one of n"
)
_INDEX_ZERO = "SQL counts from 1, so the index 0 finds nothing; write 1 for the first item, as in `items[1]`"


@dataclass
class Syntax:
    """What an expression's text shows, without any data."""

    problem: str | None = None
    """Why the text cannot be used as SQL. It may still be the name of a column."""
    refs: list[str] = field(default_factory=list)
    """The names of the columns that it reads."""
    ordered: list[str] = field(default_factory=list)
    """The columns whose values are compared by order."""
    cast: list[str] = field(default_factory=list)
    """The columns whose text is cast to a number."""
    vocabularies: list[str] = field(default_factory=list)
    tokens: list[tuple[str, str]] = field(default_factory=list)
    """The vocabulary and the token of each `token_id`."""
    seeded: bool = False
    """Whether the result depends on the seed."""
    draws: bool = False
    mistake: str | None = None
    """Why a build refuses it, though it runs. A stored version that has it is still served."""
    indexed_only: frozenset[str] = frozenset()
    """The columns, in lower case, of which it takes only items, slices or the length."""
    rewritten: dict[rewriting.Rewrite, str] = field(default_factory=dict)
    """The text after each combination of rewrites that changes it."""
    log1p_of: str | None = None
    """If the whole expression is a call of `log1p`, the text of its argument."""


def analyse(text: str) -> Syntax:
    """Parse an expression. Invalid SQL raises nothing, but sets `Syntax.problem`."""
    if text.isidentifier() and text.lower() not in {"true", "false", "null", SEED, *_CLOCK}:
        return Syntax(refs=[text])
    try:
        return _analyse(text)
    except RecursionError:
        return Syntax(_TOO_DEEP)


def _analyse(text: str) -> Syntax:
    tree = parse(text)
    if tree["error"]:
        message = tree["error_message"].splitlines()[0]
        return Syntax(_TOO_DEEP if "expression depth" in message else f"not valid SQL: {message}")
    select = tree["statements"][0]["node"]
    plain = len(tree["statements"]) == 1 and select.keys() <= _PLAIN_SELECT and not select["cte_map"]
    if not plain or select["from_table"]["type"] != "EMPTY" or len(select["select_list"]) != 1:
        return Syntax("give a single expression, without FROM, WHERE or a second statement")
    root = expression_of(tree)
    if "alias" in root:
        return Syntax(
            f"SQL reads {root['alias']!r} as an alias, which is not allowed, and no column is named {text!r}; "
            "inside an expression, put a name with spaces in double quotes"
        )
    syntax = Syntax()
    _visit(root, frozenset(), syntax)
    syntax.refs = list(dict.fromkeys(syntax.refs))
    if not syntax.problem:
        syntax.mistake = _find_mistake(root)
        syntax.indexed_only = rewriting.indexed_only(root)
        syntax.rewritten = rewriting.rewrite_variants(text, root)
        is_plain_call = function_of(root) == "log1p" and "schema" not in root and len(root.get("arguments", ())) == 1
        if is_plain_call and not syntax.rewritten:
            syntax.log1p_of = to_sql(root["arguments"][0]["expression"])
    return syntax


def _parameter_names(root: Node) -> set[str]:
    return {node["column_names"][0].lower() for node in nodes_in(root) if node["class"] == "COLUMN_REF"}


def _visit(node: Node, bound: frozenset[str], syntax: Syntax) -> None:
    """Add what a node and those below it read. `bound` holds the parameters of the lambdas around it."""
    kind, function = node["class"], function_of(node)
    children = list(children_of(node))
    if kind in _REFUSED_CLASSES:
        syntax.problem = _REFUSED_CLASSES[kind]
        return
    if kind == "LAMBDA" and node["expr"]["class"] != "CONSTANT":  # `column -> 'key'` is JSON's arrow.
        _visit(node["expr"], bound | _parameter_names(node["lhs"]), syntax)
        return
    if kind == "LAMBDA" and node.get("syntax_type") == "LAMBDA_KEYWORD":
        return
    # In `text.lower()` the column stands where a schema's name would.
    name = node["column_names"][0] if kind == "COLUMN_REF" else node.get("catalog") or node.get("schema")
    volatile = function in _VOLATILE or function.startswith(_VOLATILE_PREFIXES)
    if volatile or (function == "age" and len(children) == 1) or (name or "").lower() in _CLOCK:
        syntax.problem = f"{function or name} may differ between runs; for randomness use draw(...)"
    elif name == SEED:
        syntax.seeded = True
    elif name and name.lower() not in bound and (kind == "COLUMN_REF" or (kind == "FUNCTION" and name != "main")):
        syntax.refs.append(name)
    if function == "draw":
        syntax.seeded = syntax.draws = True
        if not children and not name:
            syntax.problem = "draw needs something that tells the rows apart, as in draw(user)"
    if function == "token_id":
        literals = [child.get("literal", {}) for child in children]
        if [literal.get("kind") for literal in literals] == ["STRING", "STRING"]:
            vocabulary, token = (literal.get("text", "") for literal in literals)
            syntax.vocabularies.append(vocabulary)
            syntax.tokens.append((vocabulary, token))
        else:
            syntax.problem = "token_id takes a vocabulary's name and a token, each in single quotes"
    if function == "vocabulary_size":
        literal = children[0].get("literal", {}) if len(children) == 1 else {}
        if literal.get("kind") == "STRING":
            syntax.vocabularies.append(literal.get("text", ""))
        else:
            syntax.problem = "vocabulary_size takes a vocabulary's name in single quotes"
    if node["type"] in _ORDERING or kind == "BETWEEN" or function in _ORDERING_FUNCTIONS:
        operands = [child["column_names"][0] for child in children if child["class"] == "COLUMN_REF"]
        syntax.ordered += [operand for operand in operands if operand.lower() not in bound]
    if kind == "CAST" and _NUMBER_TYPE.fullmatch(str(node.get("type_expr", {}).get("type_name")).upper()):
        operand = node["child"]
        while (function_of(operand) or operand["type"]) in _KEEP_NUMBERS:
            operand = next(children_of(operand), {"class": "", "type": ""})
        if (column := column_of(operand)) and column.lower() not in bound:
            syntax.cast.append(column)
    for child in children:
        _visit(child, bound, syntax)


def _find_mistake(root: Node) -> str | None:
    """Find SQL that runs without an error but is never what was meant. Return advice on it, or None."""
    for node in nodes_in(root):
        if function_of(node) == "hash" and any(SEED in (column_of(n), n.get("schema")) for n in nodes_in(node)):
            return _HASHED_SEED
        if _takes_item_zero(node):
            return _INDEX_ZERO
    return None


def _takes_item_zero(node: Node) -> bool:
    if not (_is_extract(node) or function_of(node) == "split_part"):
        return False
    operands = list(children_of(node))
    is_zero = any(index.get("literal") == {"kind": "INTEGER", "text": "0"} for index in operands[-1:])
    return is_zero and not (_is_extract(node) and _may_have_key_zero(operands[0]))


def _is_extract(node: Node) -> bool:
    return node["type"] == "ARRAY_EXTRACT" or function_of(node) in _EXTRACTS


def _may_have_key_zero(node: Node) -> bool:
    """Return whether a value is JSON, which counts from 0, or a map. Columns hold those as text and as lists."""
    if node["class"] == "CAST":
        return str(node.get("type_expr", {}).get("type_name")).upper() in ("JSON", "MAP")
    if _is_extract(node) or node["type"] == "STRUCT_EXTRACT":
        return any(map(_may_have_key_zero, children_of(node)))
    is_arrow = node["class"] == "LAMBDA"
    return is_arrow or function_of(node) in ("json", "json_extract", "to_json", "map", "map_concat", "map_from_entries")
