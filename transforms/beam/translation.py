"""The Beam engine: a `ParDo` for each phase of a program, after a `GroupByKey` where its elements are keyed."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows

from recordmill.transforms.beam.staging import CreateStaged, Staged, is_local
from recordmill.transforms.engine.phases import Channel, Delivery, Phase, Program, Task

METRICS = "recordmill"
"""The namespace of the row counts among a job's metrics."""


class RunProgram(beam.PTransform):
    """A transform that runs a program.

    Args:
        program: The phases to run.
        result: The channel whose elements the transform returns, if any.
        input_channel: The channel that gets the input collection. Without one, apply the transform to a pipeline.
    """

    def __init__(self, program: Program, result: Channel | None = None, input_channel: Channel | None = None) -> None:
        super().__init__()
        self._program, self._result, self._input_channel = program, result, input_channel

    def expand(self, start: Any) -> Any:  # Beam would log a warning about `PCollection | None`.
        graph = _Graph(start.pipeline, self._program, {self._input_channel: start} if self._input_channel else {})
        for phase in self._program.phases:
            graph.add(phase)
        return graph.collection(self._result) if self._result else None


class _Graph:
    def __init__(self, pipeline: beam.Pipeline, program: Program, inputs: Mapping[Channel, beam.PCollection]) -> None:
        self._pipeline, self._initial = pipeline, program.initial_elements
        self._keyed = {phase.reads for phase in program.phases if phase.delivery is not Delivery.AS_WRITTEN}
        self._written: dict[Channel, list[beam.PCollection]] = defaultdict(list)
        self._collections = dict(inputs)
        self._grouped: dict[Channel, beam.PCollection] = {}
        self._untagged: dict[Channel, beam.PCollection] = {}

    def add(self, phase: Phase) -> None:
        tags = {channel: f"out{index}" for index, channel in enumerate(phase.task.writes)}
        work = _RunTask(Staged.of(phase.task, self._pipeline), tags)
        sides = [self._side_input(side) for side in phase.sides]
        outputs = self._main_input(phase) | phase.name >> beam.ParDo(work, *sides).with_outputs(*tags.values())
        for channel, tag in tags.items():
            self._written[channel].append(outputs[tag])

    def collection(self, channel: Channel) -> beam.PCollection:
        """Return all the elements of a channel."""
        if channel not in self._collections:
            pieces = self._written[channel]
            if channel in self._initial or not pieces:
                pieces.append(self._pipeline | f"Create {channel}" >> CreateStaged(self._initial.get(channel, ())))
            for piece in pieces:  # Runners need the inputs of a Flatten to have one coder.
                piece.element_type = beam.typehints.Tuple[Any, Any] if channel in self._keyed else beam.typehints.Any
            self._collections[channel] = (
                pieces[0] if len(pieces) == 1 else pieces | f"Flatten {channel}" >> beam.Flatten()
            )
        return self._collections[channel]

    def _side_input(self, channel: Channel) -> beam.pvalue.AsList:
        """Return a channel as a side input, never directly from a tagged output.

        BundleBasedDirectRunner, which DirectRunner may choose, silently leaves such a side input empty.
        """
        if channel not in self._untagged:
            elements = self.collection(channel)
            self._untagged[channel] = elements | f"Untag {channel}" >> beam.Map(_identity) if elements.tag else elements
        return beam.pvalue.AsList(self._untagged[channel])

    def _main_input(self, phase: Phase) -> beam.PCollection:
        if phase.delivery is Delivery.SPREAD:
            return self._spread(phase.reads, f"Spread for {phase.name}")
        elements = self.collection(phase.reads)
        if phase.delivery is Delivery.GROUPED:
            if phase.reads not in self._grouped:
                self._grouped[phase.reads] = elements | f"Group {phase.reads}" >> beam.GroupByKey()
            return self._grouped[phase.reads]
        return elements

    def _spread(self, channel: Channel, label: str) -> beam.PCollection:
        """Spread a channel with a GroupByKey, which unlike Reshuffle ends a fused stage on every runner.

        Each phase gets its own. FnApiRunner holds a Flatten back until the inputs of the stages that feed it have been
        read by all their readers, so sharing one with a later pass would deadlock.
        """
        if is_local(self._pipeline) and channel in self._initial and not self._written[channel]:
            # Long lists of files would be slow to pickle, so only their indices are grouped.
            elements = self._initial[channel]
            indices = self._pipeline | f"{label}: indices" >> CreateStaged([(at, None) for at in range(len(elements))])
            groups = indices | label >> beam.GroupByKey()
            return groups | f"{label}: load" >> beam.Map(_element_at, Staged.of(elements, self._pipeline))
        return self.collection(channel) | label >> beam.GroupByKey() | f"{label}: ungroup" >> beam.FlatMap(_ungroup)


def _identity(element: Any) -> Any:
    return element


def _element_at(group: Any, elements: Any) -> Any:
    return elements.load()[group[0]]


def _ungroup(group: Any) -> Any:
    key, values = group
    return ((key, value) for value in values)


class _RunTask(beam.DoFn):
    """A DoFn that runs a phase's task. The task starts at a bundle's first element, which brings the side inputs."""

    def __init__(self, staged: Staged[Task], tags: Mapping[Channel, str]) -> None:
        self._staged, self._tags = staged, tags
        self._loaded: Task | None = None

    def start_bundle(self) -> None:
        self._task: Task | None = None

    def process(self, element: Any, *sides: Any) -> Iterable[Any]:
        if self._task is None:
            self._loaded = self._loaded or self._staged.load()
            self._task = self._loaded.start_copy(sides)
        for channel, value in self._task.process(element):
            yield beam.pvalue.TaggedOutput(self._tags[channel], value)

    def finish_bundle(self) -> Iterator[Any]:
        task, self._task = self._task, None  # The runner keeps this DoFn through all the later phases.
        if task is not None:
            for channel, value in task.finish():
                yield beam.pvalue.TaggedOutput(self._tags[channel], GlobalWindows.windowed_value(value))
            for name, count in task.metrics().items():
                beam.metrics.Metrics.counter(METRICS, name).inc(count)
