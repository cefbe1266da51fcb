"""A version records what decided its splits, so that the next build can warn before it moves rows between them."""

import contextlib
from collections.abc import Callable
from enum import Enum, auto

from recordmill.schemas.errors import SpecError
from recordmill.schemas.loading import parse_stored_spec
from recordmill.schemas.manifest import Manifest, SplitRule
from recordmill.schemas.sources import JsonSource
from recordmill.schemas.spec import Spec
from recordmill.transforms.plan import first_release
from recordmill.transforms.plan.history import Column, History
from recordmill.transforms.plan.sources import column_types, feature_uses, split_uses
from recordmill.transforms.plan.split_key import SplitKey, default_key_step
from recordmill.transforms.read.reader import ReadPlan
from recordmill.transforms.steps.registry import make_steps
from recordmill.transforms.steps.splits import KeyPart, placeless_columns
from recordmill.transforms.steps.step import Branch
from recordmill.transforms.storage import storage

_LOSSY_TYPES = ("float32", "timestamp")


class _Hashed(Enum):
    """This is how a source's column goes into a split key."""

    AS_READ = auto()
    COMPARED = auto()
    """It is hashed by its typed values, as `KeyPart.is_compared` has it."""
    TYPED = auto()
    COMPUTED_FROM = auto()


_HowRead = Callable[[str, _Hashed], list[str]]


def split_rule(spec: Spec, key: SplitKey, history: History, source: Branch) -> SplitRule:
    types = column_types(spec, history.steps)

    def how_read(name: str, hashed: _Hashed) -> list[str]:
        details = _how_read(spec, name, types.get(name), hashed)
        if key.parts:
            for member in source.members:
                makers, _ = History(member.steps[:-1], member.read_plan.seen).makers(Column(name, len(member.steps)))
                details += [f"in {step.stage.source}, {step.describe()}" for step in makers]
        return details

    columns = None if source.members else _counted_columns(spec, key, history, source.read_plan)
    return _rule(spec, key, history, how_read).model_copy(update={"columns": columns})


def changed_splits_warning(rule: SplitRule, current: Manifest, folder: str) -> str | None:
    """Return a warning if the version in `folder` decided its splits by another rule."""
    old = current.split_rule
    if old is None:
        with contextlib.suppress(OSError, SpecError):
            old = _rule_of_first_release(
                parse_stored_spec(storage.read_bytes(storage.join(folder, "spec.yaml")), "", folder)
            )
    if old is None:
        return (
            f"cannot tell how the current version, {current.version}, decided its splits: its spec.yaml is unreadable"
        )
    if old.columns is None or rule.columns is None:
        old, rule = (each.model_copy(update={"columns": None}) for each in (old, rule))
    if old == rule:
        return None
    return (
        f"the splits are decided otherwise than in the current version, {current.version}, so rows may move between "
        f"them, and a model trained on that version may have seen test rows of this one. Before: {_in_words(old)}. "
        f"Now: {_in_words(rule)}"
    )


def _rule(spec: Spec, key: SplitKey, history: History, how_read: _HowRead) -> SplitRule:
    """Describe a key. `how_read` tells what is special about a source column that goes into it."""
    if spec.splits is None or not spec.divides_rows:
        return SplitRule(by="files" if spec.splits_by_path else "nothing")
    described = [_describe(column, part, history, how_read) for column, part in zip(key.hashed, key.parts, strict=True)]
    if spec.splits.fractions is None:
        return SplitRule(by="column", key=described)
    if not key.parts:
        declared = {name for source in spec.all_sources for name in (*source.types, *source.lists)}
        described = [each for name in sorted(declared) for each in how_read(name, _Hashed.AS_READ)]
    for source in spec.all_sources:
        if source.missing:
            described.append(f"{' and '.join(map(repr, sorted(source.missing)))} as missing")
    if key.stratum:
        described.append(f"stratified by {key.stratum.name}")
    fractions = list(spec.splits.fractions.items())
    return SplitRule(by="key" if key.parts else "row", key=described, seed=spec.seed, fractions=fractions)


def _describe(column: Column, part: KeyPart, history: History, how_read: _HowRead) -> str:
    column = history.through_copies(column)
    makers, inputs = history.makers(column)
    hashed = _Hashed.TYPED if all(step.reshapes for step in makers) else _Hashed.COMPUTED_FROM
    details = [detail for name in sorted(inputs) for detail in how_read(name, hashed)]
    details += [step.describe() for step in makers]
    if part.tokens_of:
        details.append("as tokens")
    if options := part.normalized_by:
        changes = [options.normalize, options.lowercase and "lowercase", options.digits == "zero" and "digits: zero"]
        details += [change for change in changes if change]
    return f"{column.name} ({'; '.join(details)})" if details else column.name


def _how_read(spec: Spec, name: str, kind: str | None, hashed: _Hashed) -> list[str]:
    details = [f"{name} cut at {source.lists[name]!r}" for source in spec.all_sources if name in source.lists]
    changes_result = hashed is _Hashed.COMPUTED_FROM and kind not in (None, "string")
    changes_hash = hashed is not _Hashed.AS_READ and kind in _LOSSY_TYPES
    if hashed is _Hashed.COMPARED and kind == "float32":
        details.append(f"{name} as the digits of a float32")
    elif changes_result or changes_hash:
        details.append(f"{name} as {kind}")
    return details


def _counted_columns(spec: Spec, key: SplitKey, history: History, read_plan: ReadPlan) -> list[str] | None:
    """Return the columns of a split by row. JSON keys that the spec does not use count together, whatever they are."""
    if spec.splits is None or key.parts or not read_plan.seen:
        return None
    names = set(read_plan.seen)
    if isinstance(spec.source, JsonSource):
        is_opaque = any(step.opaque for step in history.steps)
        names = {"all keys"} if is_opaque else set(read_plan.required - read_plan.only_declared)
    return sorted({name.strip().casefold() for name in names - placeless_columns(spec) - read_plan.from_places})


def _rule_of_first_release(spec: Spec) -> SplitRule:
    """Work out the rule that release 0.1.0 followed.

    Its default key never followed `dedupe`. It hashed ids, unless they replaced their text, and that text unchanged.
    It hashed a column after giving it its type, and let a float32 feature round what the steps saw.
    """
    steps, main = make_steps(spec), spec.main_source
    history = History(steps, ())
    columns = [Column(use.text, len(steps)) for use in split_uses(spec)]
    if not columns and (index := default_key_step(steps, follow_dedupe=False)) is not None:
        columns = [Column(name, index) for name in steps[index].key]
    hashed = []
    for column in columns:
        index = history.last_change(column)
        ids = None if index is None else steps[index].ids_of()
        hashed.append(Column(column.name, index or 0) if ids and ids.column == column.name else column)
    used = {name for use in (*feature_uses(spec), *(use for step in steps for use in step.reads)) for name in use.names}
    types, declared = first_release.column_types(spec, steps), first_release.declared_columns(spec, steps)

    def how_read(name: str, hashed: _Hashed) -> list[str]:
        kind = types.get(name)
        if hashed is not _Hashed.COMPUTED_FROM:
            kind, hashed = kind if name in declared else None, _Hashed.TYPED
        details = _how_read(spec, name, kind, hashed)
        if not columns and isinstance(main, JsonSource) and name not in used:
            details.append(f"{name} apart from the other keys")
        return details

    rule = _rule(
        spec, SplitKey(tuple(columns), tuple(hashed), tuple(KeyPart(c.name) for c in hashed)), history, how_read
    )
    is_all_typed = bool(columns) and all(column.name in main.types for column in hashed)
    if main.decimal == "," and rule.seed is not None and not is_all_typed:
        return rule.model_copy(update={"key": [*rule.key, "undeclared numbers with a decimal comma as text"]})
    return rule


def _in_words(rule: SplitRule) -> str:
    key = ", ".join(rule.key)
    if rule.by in ("nothing", "files", "column"):
        return {"nothing": "one split", "files": "by file", "column": f"by the column {key}"}[rule.by]
    if rule.by == "row":
        details = "; ".join(filter(None, [", ".join(rule.columns or ()), key]))
        key = f"the whole row ({details})" if details else "the whole row"
    fractions = ", ".join(f"{name} {fraction:g}" for name, fraction in rule.fractions)
    return f"by {key}, with the seed {rule.seed} and the fractions {fractions}"
