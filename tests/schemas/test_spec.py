"""A wrong spec is refused before any work, with its line and the nearest valid name."""

import json
from pathlib import Path

import jsonschema
import pytest

from recordmill.pipeline.specs import resolve_spec
from recordmill.schemas import Spec, SpecError, load_spec
from recordmill.schemas.parser import spec_data
from recordmill.schemas.reasons import Reason
from recordmill.schemas.yaml_file import dump_yaml, parse_yaml
from support.direct import convert

ROOT = Path(__file__).parents[2]
SPEC = """\
name: test
source:
  format: csv
  path: in.csv
vocabularies:
  words: {tokenizer: words}
steps:
  - filter: len(text) > 0
  - tokenize: {from: text, to: ids, vocabulary: words}
features:
  ids: {type: int64, shape: [-1]}
  year: int64
output: {shuffle: true}
"""


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("output:", "ouput:", "line 13: ouput: unknown key 'ouput'; did you mean 'output'?"),
        ("shuffle", "shufle", "line 13: output.shufle: unknown key 'shufle'; did you mean 'shuffle'?"),
        ("csv\n  path", "cvs\n  path", "line 3: source.format: unknown format 'cvs'; did you mean 'csv'?"),
        ("  path: in.csv", "  paht: in.csv", "line 4: source.paht: unknown key 'paht'; did you mean 'path'?"),
        ("  path: in.csv\n", "", "line 2: source: `path` is required"),
        ("- filter", "- fliter", "line 8: steps[0].fliter: unknown step 'fliter'; did you mean 'filter'?"),
        ("  - tokenize", "    tokenize", "line 8: steps[0]: a step has exactly one key"),
        ("vocabulary: words", "vocabulary: word", "line 9: steps[1].tokenize.vocabulary: unknown vocabulary 'word'"),
        ("tokenizer: words", "tokenizer: word", "line 6: vocabularies.words.tokenizer: unknown tokenizer 'word'"),
        ("tokenizer: words", "tokenizer: {hugingface: x}", "did you mean 'huggingface'?"),
        ("tokenizer: words", "tokens: [a], size: 3", "line 6: vocabularies.words.size: `size` shapes a counted"),
        ("year: int64", "year: int46", "line 12: features.year: unknown value 'int46'; did you mean 'int64'?"),
        ("year: int64", "yaer: int64", "line 12: features.yaer: unknown column 'yaer'; did you mean 'year'?"),
        ("from: text", "from: txt", "line 9: steps[1].tokenize.from: unknown column 'txt'; did you mean 'text'?"),
        ("len(text)", "len(txet)", "line 8: steps[0].filter: unknown column 'txet'; did you mean 'text'?"),
        ("len(text)", "lenn(text)", "line 8: steps[0].filter: Catalog Error"),
        ("{type: int64, shape: [-1]}", "int64", "line 11: features.ids: tokenizing gives a list of ids"),
        ("vocabulary: words}", "vocabulary: words, pad: true}", "line 9: steps[1].tokenize.pad: `pad` fills to"),
        ("vocabulary: words}", "vocabulary: words, pad: true, max_length: 1e12}", "limits.max_record_size"),
        ("shape: [-1]", "shape: [99999, 99999]", "line 11: features.ids.shape: so many values"),
        ("filter: len(text) > 0", "dedupe: []", "line 8: steps[0].dedupe: this cannot be empty"),
        ("name: test", "name: ../test", "line 1: name: '../test' becomes part of a file name"),
        ("words: {", "a/b: {", "'a/b' becomes part of a file name"),
        ("output: {shuffle: true}", "splits: {fractions: {'..': 1}}", "'..' becomes part of a file name"),
        ("output: {shuffle: true}", "splits: {fractions: {a: 0.5, b: 0.4}}", "add up to 0.9, not 1"),
        ("shuffle: true", "shard_size: big", "line 13: output.shard_size: 'big' is not a size"),
        ("output: {shuffle: true}", "checks: {max_rejected: 0.01}", 'a share in quotes such as "1%"'),
        ("year: int64", "year: int64\n  year: string", "line 13: not valid YAML: found duplicate key"),
        ("shape: [-1]}", "shape: [-1}", "line 11: not valid YAML"),
        ("name: test", "name: !!python/object/apply:os.getcwd []", "line 1: not valid YAML"),
    ],
)
def test_errors_name_the_line(mill, old, new, message):
    mill.write("in.csv", "text,year\nhello,2020\n")
    assert old in SPEC
    with pytest.raises(SpecError) as caught:
        convert(mill, SPEC.replace(old, new))
    assert message in str(caught.value)
    assert str(caught.value).startswith(str(mill.folder / "spec.yaml"))


def test_yaml_is_version_1_2_and_names_stay_as_spelled(mill):
    source = "source: {format: csv, path: x, columns: [on, 007, 2024-01-02, 5]}"
    spec = load_spec(mill.spec(f"name: no\n{source}\nfeatures: {{true: int64, 1.50: int64}}"))
    assert parse_yaml('"\\ud83d\\ude00": 1', "spec")[0] == {"😀": 1}
    assert spec.name == "no"
    assert [column.name for column in spec.source.columns] == ["on", "007", "2024-01-02", "5"]
    assert list(spec.features) == ["true", "1.50"]


def test_a_key_without_a_value_is_left_out(mill):
    spec = load_spec(mill.spec(SPEC.replace("{tokenizer: words}", "").replace(" {shuffle: true}", "\nsplits:")))
    assert (spec.vocabularies["words"].tokenizer, spec.output.shuffle, spec.splits) == (None, False, None)


def test_settings_and_inputs_replace_keys(mill):
    settings = [
        "output.shards=4",
        "steps[0].filter=len(text) > 9",
        "checks.max_rejected=1%",
        "steps.1.tokenize.end=true",
    ]
    spec = resolve_spec(mill.spec(SPEC), ["other/*.csv"], settings)
    assert (spec.output.shards, spec.output.shuffle, spec.checks.max_rejected) == (4, True, "1%")
    assert (spec.steps[0].filter, spec.steps[1].tokenize.end) == ("len(text) > 9", True)
    assert (spec.source.path, spec.origin.input_folder) == (["other/*.csv"], str(Path.cwd()))
    with pytest.raises(SpecError, match="--set takes KEY=VALUE"):
        resolve_spec(mill.spec(SPEC), settings=["shuffle"])


def test_alias_bombs_and_deep_nesting_are_refused(monkeypatch):
    bomb = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))
    with pytest.raises(SpecError, match="RECORDMILL_MAX_SPEC_NODES"):
        parse_yaml(bomb, "spec")
    with pytest.raises(SpecError, match="refers to itself"):
        parse_yaml("a: &a [*a]", "spec")
    with pytest.raises(SpecError, match=r"line 1: nesting is deeper than the limit of 64"):
        parse_yaml("[" * 100_000, "spec")
    monkeypatch.setenv("RECORDMILL_MAX_SPEC_DEPTH", "100")
    assert parse_yaml("[" * 70 + "]" * 70, "spec")[0]
    assert parse_yaml("a: &a {x: 1}\nb: {<<: *a, y: 2}", "spec")[0]["b"] == {"x": 1, "y": 2}


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("examples/*/*.yaml")), ids=lambda path: f"{path.parent.name}/{path.name}"
)
def test_examples_pass_the_json_schema_and_survive_being_stored(path):
    schema = json.loads((ROOT / "docs" / "spec.schema.json").read_text())
    jsonschema.Draft202012Validator(schema).validate(parse_yaml(path.read_text(), "spec")[0])
    spec = load_spec(path)
    assert Spec.model_validate(parse_yaml(dump_yaml(spec_data(spec)), "stored")[0]).model_dump() == spec.model_dump()


def test_the_published_json_schema_is_current():
    """Regenerate it with the command in docs/architecture.md."""
    assert json.loads((ROOT / "docs" / "spec.schema.json").read_text()) == Spec.model_json_schema()


def test_every_reason_code_is_documented():
    page = (ROOT / "docs" / "input.md").read_text()
    assert [reason.value for reason in Reason if f"`{reason.value}`" not in page] == []
