"""Real text through real tokenizers, against transformers."""

import json
from collections import Counter
from itertools import compress

import pytest

from support.oracle import from_hub, transformers_process
from support.packing import chunks, segments_of
from support.texts import IDS, tokenized

BERT, ROBERTA, GPT2 = "google-bert/bert-base-uncased", "FacebookAI/roberta-base", "openai-community/gpt2"
T5, SMOL = "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
BOTH = {"start": True, "end": True}
AROUND = {BERT: BOTH, ROBERTA: BOTH, T5: {"end": True}, GPT2: {}, SMOL: {}}
"""The options that give each model's own template."""
AS_SAVED = {"loader": "PreTrainedTokenizerFast"}
"""For SmolLM2, AutoTokenizer takes GPT-2's way of splitting words in place of the one in the model's tokenizer.json."""
MASKS = {"attention_mask": "attention_mask", "type_ids": "token_type_ids"}


@pytest.fixture(scope="module")
def oracle():
    with transformers_process() as evaluate:
        yield evaluate


@pytest.fixture(scope="module")
def problems(data):
    return [json.loads(line) for line in (data / "jsonl/gsm8k_test.jsonl").read_text().splitlines()[:300]]


@pytest.fixture(scope="module")
def sentences(data):
    """Tweets and forum posts, with emoji and odd characters. Each word's label is its tag's index among the tags."""
    blocks = (data / "conll/emerging.dev.conll").read_text().strip().split("\n\n")
    pairs = [[line.split("\t") for line in block.split("\n")] for block in blocks]
    tags = sorted({tag for sentence in pairs for _, tag in sentence})
    return [{"text": [word for word, _ in each], "tags": [tags.index(tag) for _, tag in each]} for each in pairs]


@pytest.fixture(scope="module")
def chats(problems, data):
    chinese = [line.split("\t") for line in (data / "parallel/tatoeba_cmn.txt").read_text().splitlines()[-100:]]
    turns = [(each["question"], each["answer"]) for each in problems] + [(each[0], each[1]) for each in chinese]
    turns += [("Space?", "\n\n  around \n"), ("Nothing?", ""), ("assistant", "assistant"), ("👍", "👍🏽")]
    rows = []
    for index in range(len(turns)):
        messages = [{"role": "system", "content": "Be brief."}] * (index % 2)
        for question, answer in turns[index : index + 1 + index % 3]:
            messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        rows.append({"text": messages + [{"role": "user", "content": "Thanks"}] * (index % 5 == 0)})
    return rows


def records_of(outcome):
    assert outcome.rejects == []
    return [{"input_ids" if name == "ids" else name: ids for name, ids in each.items()} for each in outcome.records]


@pytest.mark.parametrize("model", AROUND)
@pytest.mark.parametrize("truncate", ["longest_first", "first", "second"])
def test_pairs(mill, oracle, problems, model, truncate):
    vocabulary, length = from_hub(model), 128
    step = {"from": ["question", "answer"], "max_length": length, "truncate": truncate, "pad": True}
    settings = {GPT2: {"pad_token": "<|endoftext|>"}, SMOL: AS_SAVED}.get(model, {})
    vocabulary |= {"special": {"pad": "<|endoftext|>"}} if model == GPT2 else {}
    outcome = tokenized(mill, problems, vocabulary, step | AROUND[model] | MASKS)
    sizes = oracle(model, "[len(tokenizer.tokenize(text)) for text in row.values()]", problems, **settings)
    [room] = oracle(model, f"{length} - tokenizer.num_special_tokens_to_add(pair=True)", [0], **settings)
    is_crowded = [{"first": b >= room, "second": a >= room}.get(truncate, False) for a, b in sizes]
    assert outcome.reasons == [(line, "wrong_shape") for line, crowded in enumerate(is_crowded, 1) if crowded]
    rows = [row for row, crowded in zip(problems, is_crowded, strict=True) if not crowded]
    sizes = [size for size, crowded in zip(sizes, is_crowded, strict=True) if not crowded]
    strategy = truncate if truncate == "longest_first" else f"only_{truncate}"
    options = f"max_length={length}, truncation={strategy!r}, padding='max_length', return_token_type_ids=True"
    expected = oracle(model, f"dict(tokenizer(row['question'], row['answer'], {options}))", rows, **settings)
    outcome.rejects.clear()
    # Where both texts are cut and one token is left over, transformers gives it to the text that was longer.
    is_tie = [truncate == "longest_first" and room % 2 and room // 2 < a <= b for a, b in sizes]
    compared = [each for *each, tie in zip(records_of(outcome), expected, is_tie, strict=True) if not tie]
    assert len(compared) > 150
    assert [ours for ours, _ in compared] == [theirs for _, theirs in compared]


@pytest.mark.parametrize("model", [BERT, ROBERTA, T5])
def test_windows_of_a_pair(mill, oracle, problems, model):
    """transformers takes the overlap of two windows, where `every` is the distance between their starts."""
    rows = [{"question": "How many?", "answer": each["answer"]} for each in problems]
    [width] = oracle(model, "48 - len(tokenizer('How many?', 'the')['input_ids']) + 1", [0])
    step = {"from": ["question", "answer"], "max_length": 48, "every": 16, **AROUND[model]}
    options = f"max_length=48, truncation='only_second', stride={width - 16}, return_overflowing_tokens=True"
    expected = oracle(model, f"tokenizer(row['question'], row['answer'], {options})['input_ids']", rows)
    assert tokenized(mill, rows, from_hub(model), step).column("ids") == [ids for each in expected for ids in each]


@pytest.mark.parametrize("model", AROUND)
def test_windows_packed_whole(mill, oracle, problems, model):
    rows = [{"text": each["answer"]} for each in problems]
    settings = AS_SAVED if model == SMOL else {}
    texts = oracle(model, "tokenizer(row['text'], add_special_tokens=False)['input_ids']", rows, **settings)
    pack = {"columns": "ids", "length": 128, "how": "whole", "segment_ids": "segments", "positions": "positions"}
    features = {"segments": IDS, "positions": IDS}
    step = {"max_length": 100, "every": 100}
    outcome = tokenized(mill, rows, from_hub(model), step, after=[{"pack": pack}], features=features)
    found = [window for record in outcome.records for window in segments_of(record)]
    assert sorted(found) == sorted(window for ids in texts for window in chunks(ids, 100))


@pytest.mark.parametrize("model", [BERT, ROBERTA])
def test_masking_whole_words(mill, oracle, sentences, model):
    rows = [{"text": [word for word in each["text"] if word.isascii() and word.isalpha()]} for each in sentences[:300]]
    rows = [row for row in rows if row["text"]]
    mask = {"mask": {"from": "ids", "vocabulary": "v", "prefix": "m", "whole_words": True, "most": 20}}
    step, features = {"words": True, "max_length": 200, "pad": True, **BOTH}, {"m_positions": IDS, "m_ids": IDS}
    outcome = tokenized(mill, rows, from_hub(model), step, after=[mask], features=features)
    encode = "tokenizer(row['text'], is_split_into_words=True)"
    settings = {} if model == BERT else {"add_prefix_space": True}
    found = oracle(model, f"(lambda found: [found['input_ids'], found.word_ids()])({encode})", rows, **settings)
    [mask_id] = oracle(model, "tokenizer.mask_token_id", [0], **settings)
    hidden, wanted = [], 0
    for record, (ids, words) in zip(outcome.records, found, strict=True):
        chosen = [at for at in record["m_positions"] if at]
        assert record["m_ids"][: len(chosen)] == [ids[at] for at in chosen]
        assert all(record["ids"][at] == index for at, index in enumerate(ids) if at not in chosen)
        pieces = Counter(words[at] for at in chosen)
        assert None not in pieces and all(words.count(word) == count for word, count in pieces.items())
        most = min(20, max(1, round(0.15 * len(ids))))
        assert len(chosen) <= most
        hidden += [record["ids"][at] == mask_id for at in chosen]
        wanted += most
    assert len(hidden) > 0.95 * wanted and sum(hidden) / len(hidden) == pytest.approx(0.8, abs=0.05)


@pytest.mark.parametrize("model", AROUND)
def test_words_and_their_labels(mill, oracle, sentences, model):
    step = {"words": True, "labels": {"from": "tags", "to": "labels"}, "max_length": 40, **AROUND[model]}
    outcome = tokenized(mill, sentences, from_hub(model), step)
    encode = "tokenizer(row['text'], is_split_into_words=True, max_length=40, truncation=True)"
    settings = {} if model in (BERT, T5) else {"add_prefix_space": True}
    found = oracle(model, f"(lambda found: [found['input_ids'], found.word_ids()])({encode})", sentences, **settings)
    every_word = "set(range(len(row['text']))) <= set(tokenizer(row['text'], is_split_into_words=True).word_ids())"
    is_whole = oracle(model, every_word, sentences, **settings)
    assert outcome.reasons == [(line, "missing_value") for line, whole in enumerate(is_whole, 1) if not whole]
    outcome.rejects.clear()
    expected = []
    for row, (ids, words) in compress(zip(sentences, found, strict=True), is_whole):
        is_first = [word is not None and word not in words[:index] for index, word in enumerate(words)]
        labels = [row["tags"][word] if first else -100 for word, first in zip(words, is_first, strict=True)]
        expected.append({"input_ids": ids, "labels": labels})
    assert records_of(outcome) == expected


def test_wordpiece_from_a_vocabulary_file(mill, oracle, data):
    from huggingface_hub import hf_hub_download

    from_hub(BERT)
    names = ("text/alice_11-0.txt", "parallel/tatoeba_cmn.txt", "conll/emerging.dev.conll")
    lines = [line for name in names for line in (data / name).read_text().splitlines()[-700:]]
    rows = [{"text": line} for line in [*lines, "Café [SEP] ΟΔΟΣ İstanbul", "x" * 101]]
    vocabulary = {"tokenizer": {"wordpiece": hf_hub_download(BERT, "vocab.txt")}, "lowercase": True}
    outcome = tokenized(mill, rows, vocabulary | {"special_in_text": "special"}, BOTH)
    assert outcome.column("ids") == oracle(BERT, "tokenizer(row['text'])['input_ids']", rows)


@pytest.mark.parametrize("model", AROUND)
def test_special_tokens_as_plain_text(mill, oracle, model):
    rows = [{"text": text} for text in ("a [SEP] b", "<|endoftext|>", "one <s> two<mask>", "<|im_end|>\n", "x </s>")]
    outcome = tokenized(mill, rows, from_hub(model) | {"special_in_text": "plain"}, {})
    assert outcome.reasons == ([(5, "special_token")] if model == T5 else [])
    encode = "tokenizer(row['text'], add_special_tokens=False, split_special_tokens=True)['input_ids']"
    assert outcome.column("ids") == oracle(model, encode, rows[: len(outcome.records)])


def test_chats_by_the_models_own_template(mill, oracle, chats):
    outcome = tokenized(mill, chats, from_hub(SMOL), {"chat": True, "loss_mask": "loss"})
    assert outcome.column("ids") == oracle(
        SMOL, "tokenizer.apply_chat_template(row['text'])['input_ids']", chats, **AS_SAVED
    )
    [template] = oracle(SMOL, "tokenizer.chat_template", [0])
    turn = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
    answer = "{{'<|im_start|>assistant\n'}}{% generation %}{{message.content}}<|im_end|>{% endgeneration %}{{'\n'}}"
    marked = template.replace(turn, f"{{% if message.role == 'assistant' %}}{answer}{{% else %}}{turn}{{% endif %}}")
    assert outcome.column("loss") == assistant_masks(oracle, SMOL, marked, chats, **AS_SAVED)


def assistant_masks(oracle, model, template, chats, **settings):
    """Return 1 for each token that overlaps a `generation` block, by the offsets that transformers has."""
    render = "__import__('transformers.utils.chat_template_utils', fromlist=['']).render_jinja_template"
    arguments = f"[row['text']], chat_template={template!r}, return_assistant_tokens_mask=True"
    rendered = oracle(model, f"{render}({arguments}, **tokenizer.special_tokens_map)", chats, **settings)
    encode = "tokenizer(row[0][0], add_special_tokens=False, return_offsets_mapping=True)['offset_mapping']"
    return [
        [int(any(start < last and first < end for first, last in spans)) for start, end in offsets]
        for (_, [spans]), offsets in zip(rendered, oracle(model, encode, rendered, **settings), strict=True)
    ]


@pytest.mark.parametrize("model", [GPT2, T5, BERT])
def test_chats_by_a_template_of_ones_own(mill, oracle, chats, model):
    """The answer's first token takes the header's last space. T5's and BERT's tokens do not spell their text."""
    end = "sep_token" if model == BERT else "eos_token"
    template = f"""
{{% for message in messages %}}
    {{% if message.role == 'assistant' %}}
Answer: {{% generation %}}{{{{ message.content | trim }}}}{{{{ {end} }}}}{{% endgeneration %}}
    {{% else %}}
{{{{ message | tojson }}}}
    {{% endif %}}
{{% endfor %}}"""
    unmarked = template.replace("{% generation %}", "").replace("{% endgeneration %}\n", "{{ '' -}}\n")
    chats = [row for row in chats[::3] if model == GPT2 or all(each["content"].isascii() for each in row["text"])]
    expected = oracle(
        model, f"tokenizer.apply_chat_template(row['text'], chat_template={template!r})['input_ids']", chats
    )
    masks = assistant_masks(oracle, model, template, chats)
    for text in (template, unmarked):
        outcome = tokenized(mill, chats, from_hub(model), {"chat": text, "loss_mask": "loss"})
        assert (outcome.column("ids"), outcome.column("loss")) == (expected, masks)
