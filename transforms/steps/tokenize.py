"""This is the `tokenize` step."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Self

import numpy as np

from recordmill.schemas import id_steps
from recordmill.schemas.errors import Location, SpecError
from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting.counts import Count
from recordmill.transforms.kernels.arrays import Indices, Mask
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.fan_out import FanOut
from recordmill.transforms.rows.shared import unshared_sizes
from recordmill.transforms.sources.columns import ColumnUse
from recordmill.transforms.steps.base.column import KnownColumns, Lineage, Loss
from recordmill.transforms.steps.base.fields import FieldTrace
from recordmill.transforms.steps.base.step import Context, IdsOf, RowEffect, Step
from recordmill.transforms.steps.lookup import ToIds
from recordmill.transforms.storage import storage
from recordmill.transforms.text.model_files import template_text
from recordmill.transforms.text.sequences import Made, Sequences
from recordmill.transforms.text.vocabulary import Vocabulary
from recordmill.transforms.text.words import looks_like_words

_TEMPLATE_BYTES = 8 << 10
"""What a chat counts for besides its messages when batches are cut, since a template may add much text."""


class Tokenize(ToIds):
    """Adds pairs, words, chats, windows and further columns to what `ToIds` does."""

    def __init__(self, options: id_steps.Tokenize, at: Location, spec: Spec) -> None:
        super().__init__(options, at, spec)
        self.writes = tuple(options.outputs)
        if options.labels:
            self.reads = (*self.reads, ColumnUse.column(options.labels.from_, *at, "labels", "from"))
        if options.every:
            self.effect = RowEffect.MORE
        elif options.has_loss:
            self.effect = RowEffect.FEWER
        if len(options.inputs) == 2 or options.text_options:
            self._keeps_lists = False
        if options.chat:
            self.extras = ("chat",)
            if spec.vocabularies[options.vocabulary].library != "huggingface":
                raise SpecError(
                    "`chat` needs a `huggingface` or `wordpiece` tokenizer, which finds the template's special tokens",
                    (*at, "chat"),
                )
        if name := options.tools_column:
            self.reads = (*self.reads, ColumnUse(name, (name,) if options.tools else (), (*at, "tools")))
        self._folder = spec.origin.folder

    def prepared(self) -> Self:
        if (file := self.options.files.template) is None:
            return self
        path = storage.resolve(self._folder, file)
        if storage.info(path) is None:
            raise SpecError(f"there is no file {file} (looked for {path})", (*self.at, "chat"))
        return self._with_template(path)

    def for_serving(self, code_path: str | None) -> ToIds:
        return ToIds.for_serving(self._with_template(code_path) if code_path else self, code_path)

    def _with_template(self, path: str) -> Self:
        try:
            content = storage.read_bytes(path)
        except OSError as error:
            raise SpecError(f"cannot read {path}: {error.strerror or error}", (*self.at, "chat")) from None
        options = self.options.model_copy(update={"chat": template_text(content, path)})
        if not options.chat or "{" not in options.chat or "messages" not in options.chat:
            raise SpecError(f"{path} is not a Jinja template that uses `messages`", (*self.at, "chat"))
        return self.replaced(options=options, code=content)

    def trace_fields(self, trace: FieldTrace) -> None:
        for use in self.reads if self.options.chat else ():
            trace.use_as_written(*trace.read(use).values())
        super().trace_fields(trace)

    def traced(self, columns: KnownColumns) -> Self:
        labels = self.options.labels
        read = columns.get(labels.from_) if labels else None
        tools = self.options.tools_column
        # The manifest names the column of tools wherever there is one.
        options = self.options.model_copy(update={"tools": tools if tools in columns else None})
        ToIds.traced(self.replaced(options=options), columns)
        if labels:
            vocabulary = (read or Lineage()).vocabulary
            columns[labels.to] = replace(columns[labels.to], vocabulary=vocabulary, fill=labels.other)
        ids = columns[options.to].ids
        if (name := options.loss_mask) is not None:
            columns[name] = replace(columns[name], loss=Loss("mask", ids))
        if (name := options.loss_labels) is not None:
            columns[name] = replace(columns[name], loss=Loss("labels", ids), fill=id_steps.NO_LABEL)
        return self

    def ids_of(self) -> IdsOf | None:
        """The ids of a pair, a window or a chat cannot be traded for the values of one column."""
        options = self.options
        return None if len(options.inputs) == 2 or options.every or options.chat else super().ids_of()

    def stand_in(self) -> Step | None:
        return super().stand_in() if self.ids_of() and len(self.writes) == 1 else None

    def writing(self, wanted: Collection[str]) -> Self:
        """Words that are yet to be tagged have no labels."""
        if self.options.labels is None or self.options.labels.to in wanted:
            return self
        options = self.options.model_copy(update={"labels": None})
        return self.replaced(options=options, reads=self.reads[:-1], writes=tuple(options.outputs))

    def _refuse_guesses(self, batch: Batch, vocabulary: Vocabulary) -> None:
        super()._refuse_guesses(batch, vocabulary)
        for name in self.options.inputs if self.options.words is None and not self.options.chat else ():
            if vocabulary.model and vocabulary.model.is_byte_level and looks_like_words(batch.column(name)):
                raise SpecError(
                    f"{name!r} holds a list of single words, which get other ids alone than in a sentence; add "
                    "`words: true` to read them as a sentence, or `words: false` if each is a text of its own",
                    self.at,
                )

    def _apply(self, batch: Batch, context: Context) -> Iterator[Batch]:
        return super()._apply(batch, context) if self.options.is_plain else self._sequences(batch, context)

    def _sequences(self, batch: Batch, context: Context) -> Iterator[Batch]:
        options, vocabulary = self.options, context.artifacts[self.artifacts[0]]
        for piece in batch.slices(self._weights(batch)):
            columns = {name: piece.column(name) for use in self.reads for name in use.resolve(piece.columns)}
            sequences = Sequences(columns, vocabulary, options, is_served=self._is_served)
            sound = context.counter.screen(self.stage, piece, sequences.faults)
            context.counter.count(self.stage, Count.FILTERED, (sound & ~sequences.keep).sum())
            rows, keep = self._with_statistics(piece, sequences.token_counts, context), sound & sequences.keep
            if options.every:
                yield from self._windows(rows, sequences, keep, context)
            else:
                yield self._finished(rows, sequences.made(), keep, context)

    def _weights(self, batch: Batch) -> Indices:
        """Return about how large each row becomes, as far as that may be many times its text."""
        options = self.options
        weights = np.full(len(batch), 8 * len(self.writes) * options.max_length if options.pad else 0)
        if options.chat:
            sizes = sum(unshared_sizes(batch.column(name)) for use in self.reads for name in use.resolve(batch.columns))
            weights += sizes * len(self.writes) + _TEMPLATE_BYTES
        return weights

    def _windows(self, batch: Batch, sequences: Sequences, keep: Mask, context: Context) -> Iterator[Batch]:
        counts = sequences.windows * keep
        context.counter.count(self.stage, Count.ADDED, counts.sum() - keep.sum())
        fan_out = FanOut(batch, counts, batch.select(self.keep).columns.keys() - set(self.writes))
        sizes = sequences.longest_windows * 8 * len(self.writes)
        for parents, order in fan_out.pieces(sizes):
            children, made = fan_out.children(parents, order), sequences.made(parents, order)
            yield self._finished(children, made, np.ones(len(children), np.bool_), context)

    def _finished(self, batch: Batch, made: Made, keep: Mask, context: Context) -> Batch:
        if not self._is_served:
            context.counter.count(self.stage, Count.FILTERED, (keep & ~made.has_loss).sum())
            keep = keep & made.has_loss
        return self._with_lengths(batch.with_columns(made.columns), made.lengths).select(self.keep).filter(keep)
