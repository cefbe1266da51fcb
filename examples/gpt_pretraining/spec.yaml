# GPT pre-training: the documents are shuffled, joined with an end token after each, and cut into equal sequences.
name: gpt_pretraining
source: {format: jsonl, path: documents.jsonl}
vocabularies:
  # For a model's own ids, write {tokenizer: {huggingface: openai-community/gpt2}}.
  pieces: {tokenizer: bpe, size: 120}
steps:
  - dedupe: text
  - tokenize: {from: text, to: input_ids, vocabulary: pieces, end: true}
  - pack: {columns: [input_ids], length: 32, how: concatenate, shuffle: true}
splits: {fractions: {train: 0.8, validation: 0.2}}
features:
  input_ids: {type: int64, shape: [32]}
