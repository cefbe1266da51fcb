"""Choosing the split key, and the place among the steps at which the rows get their splits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from recordmill.schemas.errors import SpecError
from recordmill.schemas.spec import Spec
from recordmill.schemas.vocabularies import VocabularyOptions
from recordmill.transforms.plan.history import Column, History
from recordmill.transforms.plan.sources import split_uses
from recordmill.transforms.plan.used_fields import fields_behind
from recordmill.transforms.sources.columns import ColumnUse
from recordmill.transforms.sources.reader import ReadPlan
from recordmill.transforms.steps.base.analysis import Analysis
from recordmill.transforms.steps.base.step import Branch, RowEffect, Step
from recordmill.transforms.steps.field_tree import FieldTree
from recordmill.transforms.steps.internal.splits import KeyPart
from recordmill.transforms.steps.split_names import SPLIT_COLUMN


@dataclass(frozen=True)
class SplitKey:
    """What is hashed, or read as a split's name. Without any columns, it is the source's text or whole row."""

    columns: tuple[Column, ...] = ()
    """The columns that the spec names or, by default, those of a step's key."""
    hashed: tuple[Column, ...] = ()
    """For each of those, itself or the column whose ids it holds."""
    parts: tuple[KeyPart, ...] = ()
    place: int = 0
    """How many steps run before the rows get their splits."""
    is_default: bool = True
    stratum: Column | None = None
    """The column of `stratify`, at the place where the rows then get their splits."""
    follows_dedupe: bool = False
    """Whether the key only keeps duplicates from crowding the held-out splits. Rows without it are hashed whole."""


def default_key_step(steps: Sequence[Step], *, follow_dedupe: bool = True) -> int | None:
    """Return the index of the first step that merges rows or, with none, that compares rows before any are exploded."""
    steps = list(takewhile(lambda step: not step.lines_up, steps))  # Such a step needs the splits, and has no key.
    for index, step in enumerate(steps):
        if step.effect is RowEffect.MERGED:
            return index
    for index, step in enumerate(steps):
        if step.reshapes or not follow_dedupe:
            break
        if step.key:
            return index
    return None


def choose_split_key(spec: Spec, history: History, source: Branch, analyses: Mapping[str, Analysis]) -> SplitKey:
    chooser = _Chooser(spec, history, source.read_plan, analyses)
    key = _choose(chooser, source.member_steps)
    if spec.splits is None or spec.splits.stratify is None:
        return key
    named = Column(spec.splits.stratify, len(history.steps))
    stratum = replace(chooser, is_stratum=True).key_of([named])
    if stratum.columns[0].name != named.name:
        raise SpecError("this column is fitted on one of the splits, so it cannot decide them", ("splits", "stratify"))
    [column], place = stratum.hashed, max(key.place, stratum.place)
    name = column.name if place <= history.stays_until(column) else named.name
    return replace(key, stratum=_after_filters(Column(name, place), history))


def _after_filters(stratum: Column, history: History) -> Column:
    """Move the stratum past the filters that follow, as far as no step before them needs the splits."""
    place = stratum.index
    for index in range(stratum.index, history.stays_until(stratum)):
        step = history.steps[index]
        reads_split = step.needs_splits or any(SPLIT_COLUMN in use.names for use in step.reads)
        if step.artifacts or step.exchanges or step.second_source or step.reshapes or reads_split:
            break
        if step.effect is RowEffect.FEWER:
            place = index + 1
    return Column(stratum.name, place)


def _choose(chooser: "_Chooser", member_steps: Sequence[Step]) -> SplitKey:
    spec, history, analyses, steps = chooser.spec, chooser.history, chooser.analyses, chooser.history.steps
    if named := split_uses(spec):
        return replace(chooser.key_of([Column(use.text, len(steps)) for use in named]), is_default=False)
    index = default_key_step(steps, follow_dedupe=not any(step.reshapes for step in member_steps))
    if index is not None and steps[index].effect is RowEffect.MERGED:
        return chooser.key_of([Column(name, index) for name in steps[index].key])
    for step in (*member_steps, *steps):
        if step.needs_split_key:
            raise SpecError(
                f"`key` is required with {step.stage.name}: rows that share what it adds could land in different "
                "splits; name the column that must stay together",
                ("splits",),
            )
    if index is None:
        return SplitKey()
    columns = [Column(name, index) for name in steps[index].key]
    texts = tokenized_columns(spec, history, chooser.read_plan)
    if texts and not all(history.makers(column)[1] <= texts for column in columns):
        return SplitKey()  # Copies of a text could have different keys.
    key = chooser.key_of(columns, after_opaque_steps=True)
    is_late = any(analyses[each.analysis].splits for step in steps[: key.place] for each in step.observations)
    is_unsettled = any(_is_unsettled(analyses[name]) for name in artifacts_behind(key, history))
    return SplitKey() if is_late or is_unsettled else replace(key, follows_dedupe=True)


def tokenized_columns(spec: Spec, history: History, read_plan: ReadPlan) -> set[str]:
    """Return the source's columns that go into any tokenized text."""
    found = {name for column in _tokenized(spec, history) for name in history.makers(column)[1]}
    return found & read_plan.seen.keys() if read_plan.seen else found


def tokenized_fields(spec: Spec, history: History, read_plan: ReadPlan) -> FieldTree:
    """Return the fields of the source's objects that go into any tokenized text."""
    return fields_of_columns(_tokenized(spec, history), history, read_plan)


def fields_of_columns(columns: Sequence[Column], history: History, read_plan: ReadPlan) -> FieldTree:
    routes = [(history.makers(column)[0], [ColumnUse.column(column.name)]) for column in columns]
    return fields_behind(read_plan.seen, *routes)


def _tokenized(spec: Spec, history: History) -> list[Column]:
    options = (spec.steps[int(step.at[1])].tokenize for step in history.steps)
    return [Column(name, index) for index, each in enumerate(options) if each for name in each.inputs]


def artifacts_behind(key: SplitKey, history: History) -> list[str]:
    """Return the analyses whose ids go into what is hashed."""
    columns = [column for column, part in zip(key.hashed, key.parts, strict=True) if not part.tokens_of]
    return [name for column in columns for step in history.makers(column)[0] for name in step.artifacts]


def normalizes(options: VocabularyOptions) -> bool:
    return bool(options.lowercase or options.normalize or options.digits == "zero")


def _is_unsettled(analysis: Analysis) -> bool:
    """Return whether an analysis gives ids that may change with new data, or that depend on the splits themselves."""
    return analysis.gives_ids and (analysis.is_refitted or analysis.splits is not None)


@dataclass(frozen=True)
class _Chooser:
    spec: Spec
    history: History
    read_plan: ReadPlan
    analyses: Mapping[str, Analysis]
    is_stratum: bool = False

    def key_of(self, columns: Sequence[Column], *, after_opaque_steps: bool = False) -> SplitKey:
        """Hash the values behind ids, where those are all there at one place. Otherwise hash the columns themselves."""
        if not (self.is_stratum and self.spec.fitting_splits is None):
            columns = [self._before_fits(column) for column in columns]
        ready = {column: self._ready(column, after_opaque_steps, before_merges=True) for column in columns}
        between = self.history.steps[min(ready.values()) : max(ready.values())]
        if any(step.effect is RowEffect.MERGED for step in between):
            ready = {column: self._ready(column, after_opaque_steps) for column in columns}
        behind = {column: found for column in columns if (found := self._behind(column, ready[column]))}
        while True:
            place = max(behind[column][1] if column in behind else ready[column] for column in columns)
            too_late = [column for column, (text, _) in behind.items() if place > self.history.stays_until(text)]
            if not too_late:
                break
            for column in too_late:
                del behind[column]
        hashed = [behind[column][0] if column in behind else Column(column.name, place) for column in columns]
        parts = [self._part(each, column in behind) for column, each in zip(columns, hashed, strict=True)]
        return SplitKey(tuple(columns), tuple(hashed), tuple(parts), place)

    def _before_fits(self, column: Column) -> Column:
        """Return a column as it was before any fitted step, as far as those and later steps have only replaced it."""
        steps, earliest = self.history.steps, column
        while (index := self.history.last_change(column)) is not None:
            if (fitted := steps[index].fitted_column) is not None:
                column = earliest = Column(fitted, index)
            elif any(column.name in use.names for use in steps[index].reads):
                column = Column(column.name, index)
            else:
                break
        return earliest

    def _ready(self, column: Column, after_opaque_steps: bool, *, before_merges: bool = False) -> int:
        """Return how many steps must run before a column has the values that decide the split.

        With `before_merges`, an `explode` does not count if it only takes apart a list that a `group` made.
        """
        name, steps, seen = column.name, self.history.steps[: column.index], self.read_plan.seen
        ready = 0 if name in seen or (not seen and not any(step.opaque for step in steps)) else None
        # A function is taken to leave fresh ids alone, so that the values behind them can be hashed. It is watched.
        ids_from, merges = self._fresh_ids_step(column), 0
        for count, step in enumerate(steps, 1):
            ids = step.ids_of()
            is_written = name in step.writes and not (ids and ids.column == name)  # A value and its id split alike.
            is_added = ready is None and (step.adds is None or name in step.adds)
            is_trusted = ids_from is not None and count > ids_from
            may_be_written = step.opaque and not is_trusted and (after_opaque_steps or name not in seen)
            if is_written or is_added or may_be_written or (name in step.reshapes and not merges):
                ready, merges = count, 0
            elif name in step.reshapes:
                merges -= 1
            elif before_merges and step.effect is RowEffect.MERGED and name not in step.key and not step.lines_up:
                merges += 1
        return ready or 0

    def _fresh_ids_step(self, column: Column) -> int | None:
        """Return the index of the step that wrote a hashed column's ids, if new data can change them."""
        index = self.history.ids_step(column)
        if index is None or (self.spec.splits and self.spec.splits.column):
            return None
        return index if _is_unsettled(self.analyses[self.history.steps[index].artifacts[0]]) else None

    def _behind(self, column: Column, ready: int) -> tuple[Column, int] | None:
        """Return the column whose values are to be hashed in place of these ids, and the earliest place for that."""
        steps, index = self.history.steps, self.history.ids_step(column)
        if index is None or (ids := steps[index].ids_of()) is None:
            return None
        if ids.column == column.name and ready <= index:
            return Column(ids.column, index), ready
        if self.spec.splits and self.spec.splits.column:
            return None
        is_plain = not any(step.exchanges or step.opaque for step in steps[index:ready])
        if not is_plain or not (self.is_stratum or _is_unsettled(self.analyses[steps[index].artifacts[0]])):
            return None
        text = Column(ids.column, index)
        earliest = self._ready(text, after_opaque_steps=True)
        return text, earliest if self.history.stays_until(Column(text.name, earliest)) >= index else index

    def _part(self, column: Column, is_behind_ids: bool) -> KeyPart:
        steps = self.history.steps
        if is_behind_ids and (ids := steps[column.index].ids_of()):
            options = self.spec.vocabularies[ids.vocabulary]
            if normalizes(options):
                return KeyPart(column.name, normalized_by=options)
        if not is_behind_ids and (vocabulary := self._refitted_ids(column)):
            return KeyPart(column.name, tokens_of=vocabulary)
        return KeyPart(column.name)

    def _refitted_ids(self, column: Column) -> str | None:
        """Return the analysis whose ids a column holds, perhaps exploded, if new data can change them."""
        steps, end = self.history.steps, column.index
        while (index := self.history.last_change(self.history.through_copies(column))) is not None:
            if not steps[index].reshapes:
                is_intact = steps[index].ids_of() and not any(step.opaque for step in steps[index:end])
                name = steps[index].artifacts[0] if is_intact else None
                return name if name and self.analyses[name].is_refitted else None
            column = Column(self.history.through_copies(column).name, index)
        return None
