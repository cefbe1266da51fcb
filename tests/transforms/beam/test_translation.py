import apache_beam as beam
import pytest
from apache_beam.runners.direct.direct_runner import BundleBasedDirectRunner
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from recordmill.transforms.beam.translation import RunProgram
from support.programs import EXPECTED, sample_program


@pytest.mark.parametrize("runner", [FnApiRunner, BundleBasedDirectRunner])
def test_plain_beam_runs_a_program_without_warnings(tmp_path, caplog, runner):
    with beam.Pipeline(runner()) as pipeline:
        pipeline | RunProgram(sample_program(tmp_path / "report"))
    assert ((tmp_path / "report").read_text(), caplog.text) == (EXPECTED, "")


def test_the_inputs_of_a_flatten_have_one_coder(tmp_path):
    pipeline = beam.Pipeline(FnApiRunner())
    pipeline | RunProgram(sample_program(tmp_path / "report"))
    graph = pipeline.to_runner_api().components
    [flatten] = [each for each in graph.transforms.values() if each.unique_name.endswith("Flatten by parity")]
    assert len({graph.pcollections[each].coder_id for each in flatten.inputs.values()}) == 1
