"""The `tokenize` step."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from recordmill.schemas import steps as models
from recordmill.schemas.base import as_list
from recordmill.schemas.errors import Location, SpecError
from recordmill.schemas.spec import Spec
from recordmill.schemas.steps.tokenize import NO_LABEL
from recordmill.transforms.accounting.counts import Count
from recordmill.transforms.kernels.arrays import Indices, Mask
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.fan_out import FanOut
from recordmill.transforms.rows.shared import unshared_sizes
from recordmill.transforms.runtime.offload import start_helper
from recordmill.transforms.sources.columns import ColumnUse
from recordmill.transforms.steps.base.analysis import vocabulary_analysis
from recordmill.transforms.steps.base.column import Column, ColumnInfo, Loss, Origin
from recordmill.transforms.steps.base.context import StepContext
from recordmill.transforms.steps.base.node import ReadAs
from recordmill.transforms.steps.base.scope import Scope
from recordmill.transforms.steps.base.step import RowEffect, changed
from recordmill.transforms.steps.lookup import IdStep
from recordmill.transforms.storage import storage
from recordmill.transforms.text.model_files import decode_template
from recordmill.transforms.text.pretokenized import looks_like_words
from recordmill.transforms.text.sequences import ModelInputs, Sequences
from recordmill.transforms.text.vocabulary import Vocabulary

_TEMPLATE_BYTES = 8 << 10
"""The allowance for the text that a template adds to each chat, when batches are sized."""
_OFFSET_BYTES = 64
"""The working memory for each byte of a text whose tokens need offsets."""


class Tokenize(IdStep[models.Tokenize]):
    """Turn texts, pairs, words or chats into lists of ids, with masks, labels and windows."""

    whole = False

    def __init__(self, options: models.Tokenize, at: Location, spec: Spec) -> None:
        super().__init__(options, at, spec)
        if options.every:
            self.effect = RowEffect.MORE
        elif options.has_loss:
            self.effect = RowEffect.FEWER
        if len(options.inputs) == 2 or options.text_options:
            self._keeps_lists = False
        if options.chat and spec.vocabularies[options.vocabulary].library != "huggingface":
            raise SpecError(
                "`chat` needs a `huggingface` or `wordpiece` tokenizer, which finds the template's special tokens",
                (*at, "chat"),
            )
        self._folder = spec.origin.folder
        self._counts_tags = options.entities and spec.vocabularies[options.entities.vocabulary].counted

    def open_files(self) -> Self:
        if self.options.chat:  # It starts while the tokenizer is loaded.
            start_helper("recordmill.transforms.text.chat.rendering")
        if (file := self.options.files.template) is None:
            return self
        path = storage.resolve(self._folder, file)
        if storage.info(path) is None:
            raise SpecError(f"there is no file {file} (looked for {path})", (*self.at, "chat"))
        return self._with_template(path)

    def for_serving(self, code_path: str | None) -> Self:
        served = super().for_serving(code_path)
        return served._with_template(code_path) if code_path else served

    def _with_template(self, path: str) -> Self:
        try:
            content = storage.read_bytes(path)
        except OSError as error:
            raise SpecError(f"cannot read {path}: {error.strerror or error}", (*self.at, "chat")) from None
        template = decode_template(content, path)
        if "{" not in template or "messages" not in template:
            raise SpecError(f"{path} is not a Jinja template that uses `messages`", (*self.at, "chat"))
        return changed(self, options=self.options.model_copy(update={"chat": template}), code=content)

    def bind(self, scope: Scope) -> None:
        options = self.options
        how = ReadAs.TEXT | ReadAs.AS_WRITTEN if options.chat else ReadAs.TEXT
        # Several questions share a context, so by default the context alone decides a row's split.
        texts = self._read_texts(scope, how if options.answer else how | ReadAs.TOKENS)
        answer: list[Column] = []
        if options.answer:
            scope.read(options.inputs[-1], "from", how=how | ReadAs.TOKENS)
            answer.append(scope.read(options.answer.start, "answer", "start"))
            answer.append(scope.read(options.answer.text, "answer", "text", how=how))
        entities = self._read_entities(scope)
        labels = [scope.read(options.labels.from_, "labels", "from", how=how)] if options.labels else []
        tools: Sequence[Column] = ()
        if name := options.tools_column:
            tools = scope.read_use(ColumnUse(name, (name,) if options.tools else (), (*self.at, "tools")), how)
        if options.chat:
            scope.need_extra("chat")
        if options.every and options.max_length and options.every < options.max_length:
            scope.overlap_rows()

        # The manifest names the column of tools wherever there is one.
        text = options.model_copy(update={"tools": tools[0].name if tools else None}).text_options
        ids = self._bind_ids(scope, texts, completes=options.is_completion, text=text)
        # The ids of a pair, a window or a chat do not stand for the values of one column.
        is_one_text = len(options.inputs) == 1 and not options.every and not options.chat
        scope.write(options.to, Origin.IDS if is_one_text else Origin.COMPUTED, *texts, *tools, info=ids)
        for name in options.outputs[1:]:
            info, parents = ColumnInfo(levels=ids.levels, length_column=ids.length_column), [*texts, *tools]
            if options.labels and name == options.labels.to:
                info = replace(info, vocabulary=labels[0].info.vocabulary, fill=options.labels.other)
                parents += labels
            elif options.entities and name == options.entities.to:
                info = replace(info, vocabulary=options.entities.vocabulary, fill=NO_LABEL)
                parents += entities
            elif options.answer and name in options.answer.to:
                info = ColumnInfo()
                parents += answer
            elif name == options.loss_mask:
                info = replace(info, loss=Loss("mask", ids.ids))
            elif name == options.loss_labels:
                info = replace(info, loss=Loss("labels", ids.ids), fill=NO_LABEL)
            scope.write(name, Origin.COMPUTED, *parents, info=info)

    def _read_entities(self, scope: Scope) -> list[Column]:
        if (options := self.options.entities) is None:
            return []
        columns = [scope.read(options.from_, "entities", "from", how=ReadAs.TEXT)]
        scope.fields.use_as_tuples(columns[0].paths)
        scope.use_vocabulary(options.vocabulary, reports_misses=True)
        if self._counts_tags:
            scope.count_into(options.vocabulary, columns, "entities")
        return columns

    def without_outputs(self, unused: Collection[str]) -> Self:
        """Leave out unused labels, answers and entities, which a served text lacks, and unused offsets."""
        given = {key: getattr(self.options, key) for key in ("labels", "answer", "entities")}
        outputs = {key: each.to for key, each in given.items() if each} | {"offsets": self.options.offsets}
        left_out = {key: None for key, to in outputs.items() if to and all(name in unused for name in as_list(to))}
        return changed(self, options=self.options.model_copy(update=left_out)) if left_out else self

    def _refuse_ambiguity(self, batch: Batch, vocabulary: Vocabulary) -> None:
        super()._refuse_ambiguity(batch, vocabulary)
        if self.options.words is not None or self.options.chat:
            return
        for name in self.options.inputs:
            if vocabulary.model and vocabulary.model.is_byte_level and looks_like_words(batch.column(name)):
                raise SpecError(
                    f"{name!r} holds a list of single words, which get other ids alone than in a sentence; add "
                    "`words: true` to read them as a sentence, or `words: false` if each is a text of its own",
                    self.at,
                )

    def _apply(self, batch: Batch, vocabulary: Vocabulary, context: StepContext) -> Iterator[Batch]:
        if self.options.is_plain:
            return super()._apply(batch, vocabulary, context)
        return self._apply_to_sequences(batch, vocabulary, context)

    def _apply_to_sequences(self, batch: Batch, vocabulary: Vocabulary, context: StepContext) -> Iterator[Batch]:
        """Tokenize pairs, words, chats or windows, or plain texts with further outputs."""
        options, names = self.options, [name for use in context.planned.reads for name in use.resolve(batch.columns)]
        tags = context.bundle.artifacts[vocabulary_analysis(options.entities.vocabulary)] if options.entities else None
        for piece in batch.slices(self._output_sizes(batch, names)):
            columns = {name: piece.column(name) for name in names}
            sequences = Sequences(columns, vocabulary, options, is_served=self._is_served, tags=tags)
            is_valid = context.reject_to_mask(piece, sequences.row_errors)
            context.count(Count.FILTERED, (is_valid & ~sequences.keep).sum())
            rows = self._add_statistics(piece, sequences.token_counts, vocabulary, context)
            keep = is_valid & sequences.keep
            if options.every:
                yield from self._make_windows(rows, sequences, keep, context)
            else:
                yield self._add_outputs(rows, sequences.model_inputs(), keep, context)

    def _output_sizes(self, batch: Batch, read: Sequence[str]) -> Indices:
        """Estimate each row's size in the output, where padding or a template can make it far larger than its text."""
        options = self.options
        output_sizes = np.full(len(batch), 8 * len(options.outputs) * (options.max_length or 0) if options.pad else 0)
        if options.chat:
            sizes = sum(unshared_sizes(batch.column(name)) for name in read)
            output_sizes += sizes * len(self.options.outputs) + _TEMPLATE_BYTES
        if options.needs_offsets:
            output_sizes += sum(unshared_sizes(batch.column(name)) for name in options.inputs) * _OFFSET_BYTES
        return output_sizes

    def _make_windows(self, batch: Batch, sequences: Sequences, keep: Mask, context: StepContext) -> Iterator[Batch]:
        counts = sequences.windows * keep
        context.count(Count.ADDED, counts.sum() - keep.sum())
        fan_out = FanOut(batch, counts, batch.select(context.keep).columns.keys() - set(self.options.outputs))
        sizes = sequences.longest_windows * 8 * len(self.options.outputs)
        for parents, order in fan_out.pieces(sizes):
            children, model_inputs = fan_out.children(parents, order), sequences.model_inputs(parents, order)
            yield self._add_outputs(children, model_inputs, np.ones(len(children), np.bool_), context)

    def _add_outputs(self, batch: Batch, model_inputs: ModelInputs, keep: Mask, context: StepContext) -> Batch:
        """Add the output columns, and filter the rows that have no token to train on."""
        if not self._is_served:
            context.count(Count.FILTERED, (keep & ~model_inputs.has_loss).sum())
            keep = keep & model_inputs.has_loss
        batch = self._add_lengths(batch.with_columns(model_inputs.columns), model_inputs.lengths)
        return batch.select(context.keep).filter(keep)
