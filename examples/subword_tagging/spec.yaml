# CoNLL sentences for a subword model. A word's first piece has its tag, and the other pieces have -100.
name: subword_tagging
source:
  format: conll
  path: sentences.conll
  columns: [word, tag]
vocabularies:
  # For a real model, give its vocab.txt, or write {tokenizer: {huggingface: FacebookAI/roberta-base}}.
  pieces: {tokenizer: {wordpiece: vocab.txt}}
  tags: {reserved: [O]}
steps:
  - lookup: {from: tag, to: tag_ids, vocabulary: tags}
  - tokenize:
      from: word
      to: input_ids
      vocabulary: pieces
      words: true
      labels: {from: tag_ids, to: labels}
      start: true
      end: true
      max_length: 128
      attention_mask: attention_mask
features:
  input_ids: {type: int64, shape: [-1]}
  attention_mask: {type: int64, shape: [-1]}
  labels: {type: int64, shape: [-1]}
