"""A draft for chats builds unchanged, and produces a model's ids once its hints are uncommented."""

import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from recordmill.pipeline.draft.draft import draft_spec
from support.direct import convert
from support.example_builds import EXAMPLES
from support.losses import MODEL, bracketed, chat, chatml
from support.packing import write_rows


def uncommented(draft):
    """Follow the draft's advice."""
    text = re.sub(r"(?m)^# (vocabularies:|  .*(?:model|input_ids|labels)\b.*)$", r"\1", draft.text())
    return re.sub(r"HuggingFaceTB/[\w-]+", MODEL["tokenizer"]["huggingface"], text)


def drafted(mill, rows):
    draft = draft_spec(str(mill.folder / write_rows(mill, rows)["path"]))
    assert not draft.warnings
    return draft


def test_a_draft_for_sharegpt_keeps_every_turn(mill):
    path = EXAMPLES / "sharegpt/conversations.json"
    outcome, rows = convert(mill, draft_spec(str(path)).text()), json.loads(path.read_text())
    for key in ("from", "value"):
        expected = [[turn[key].encode() for turn in row["conversations"]] for row in rows]
        assert outcome.column(f"conversations_{key}") == expected


def test_a_draft_for_tool_calls_notes_the_fields_that_need_a_template(mill):
    draft = draft_spec(str(EXAMPLES / "tool_calls/chats.jsonl"))
    outcome = convert(mill, draft.text())
    assert len(outcome.records) == 6 and outcome.records[0].keys() == {"messages_role", "messages_content"}
    [note] = [note for note in draft.notes if note.startswith("Left out")]
    assert "'messages.tool_calls'" in note and "'tools'" in note and not draft.warnings
    text = uncommented(draft).replace("chat: true", f"chat: {EXAMPLES / 'tool_calls/template.jinja'}")
    assert convert(mill, text).column("labels") == convert(mill, EXAMPLES / "tool_calls/spec.yaml").column("labels")


def test_the_hints_tokenize_sharegpt(mill):
    turns = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]
    outcome = convert(mill, uncommented(drafted(mill, [{"conversations": turns}])))
    assert bracketed(outcome, "input_ids") == [chatml("a", "[b")]


def test_payments_with_from_and_value_are_not_chats(mill):
    outcome = convert(mill, drafted(mill, [{"paid": [{"from": "ann", "value": 3}]}] * 2).text())
    assert outcome.records == [{"paid_from": [b"ann"], "paid_value": [3]}] * 2


def test_contents_that_mix_strings_and_lists_are_not_rejected(mill):
    rows = [{"messages": chat("a", "b")}, {"messages": chat("c", [{"type": "text", "text": "d"}])}]
    draft = drafted(mill, rows)
    assert len(convert(mill, draft.text()).records) == 2
    assert bracketed(convert(mill, uncommented(draft)), "input_ids") == [chatml("a", "[b"), chatml("c", "[d")]


@pytest.mark.parametrize("has_prompt", [True, False])
def test_the_hints_train_only_the_preferred_and_the_rejected_answer(mill, has_prompt):
    chosen, rejected = chat("a", "b", "c", "yes"), chat("a", "b", "c", "no")
    row = {"prompt": chosen[:3], "chosen": chosen[3:], "rejected": rejected[3:]}
    outcome = convert(
        mill, uncommented(drafted(mill, [row if has_prompt else {"chosen": chosen, "rejected": rejected}]))
    )
    assert bracketed(outcome, "chosen_input_ids", "chosen_labels") == [chatml("a", "b", "c", "[yes")]
    assert bracketed(outcome, "rejected_input_ids", "rejected_labels") == [chatml("a", "b", "c", "[no")]


def test_prompts_alone_end_with_the_prompt_for_an_answer(mill):
    pq.write_table(pa.Table.from_pylist([{"prompt": chat("a")}]), mill.folder / "prompts.parquet")
    outcome = convert(mill, uncommented(draft_spec(str(mill.folder / "prompts.parquet"))))
    assert bracketed(outcome, "input_ids", None) == [chatml("a") + "<|im_start|>assistant\n"]
