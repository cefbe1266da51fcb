# Masked language modelling: each window of a raw document is masked in three different ways, by whole words.
name: masked_lm
source: {format: lines, path: documents.txt, documents: blank_line}
vocabularies:
  # For a model's own ids, write {tokenizer: {huggingface: google-bert/bert-base-uncased}}.
  bert: {tokenizer: {wordpiece: vocab.txt}, lowercase: true}
steps:
  - derive: {document: "array_to_string(text, ' ')"}
  - tokenize:
      from: document
      to: input_ids
      vocabulary: bert
      start: true
      end: true
      max_length: 32
      every: 30
      pad: true
      attention_mask: input_mask
  - derive: {copy: range(3)}
  - explode: copy
  - mask: {from: input_ids, prefix: masked_lm, vocabulary: bert, whole_words: true}
features:
  input_ids: {type: int64, shape: [32]}
  input_mask: {type: int64, shape: [32]}
  masked_lm_positions: {type: int64, shape: [5]}
  masked_lm_ids: {type: int64, shape: [5]}
  masked_lm_weights: {type: float32, shape: [5]}
output: {shuffle: true}
