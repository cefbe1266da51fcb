# Sentence pairs for fine-tuning BERT: [CLS] premise [SEP] hypothesis [SEP], with an attention mask and type ids.
name: bert_pairs
source:
  format: tsv
  path: pairs.tsv
vocabularies:
  # For a real model, give its vocab.txt, or write {tokenizer: {huggingface: google-bert/bert-base-uncased}}.
  bert: {tokenizer: {wordpiece: vocab.txt}, lowercase: true}
  labels: {}
steps:
  - tokenize:
      from: [premise, hypothesis]
      to: input_ids
      vocabulary: bert
      start: true
      end: true
      max_length: 24
      pad: true
      attention_mask: attention_mask
      type_ids: token_type_ids
  - lookup: {from: label, to: label, vocabulary: labels}
features:
  input_ids: {type: int64, shape: [24]}
  attention_mask: {type: int64, shape: [24]}
  token_type_ids: {type: int64, shape: [24]}
  label: int64
