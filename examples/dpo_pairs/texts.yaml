# Preference pairs of plain texts. Each completion is joined to the prompt as it is, so it brings its own space.
name: dpo_texts
source: {format: jsonl, path: texts.jsonl}
vocabularies:
  model: {tokenizer: {huggingface: model}}
steps:
  - tokenize: {from: [prompt, chosen], to: chosen_ids, vocabulary: model, end: true, loss_labels: chosen_labels}
  - tokenize: {from: [prompt, rejected], to: rejected_ids, vocabulary: model, end: true, loss_labels: rejected_labels}
features:
  chosen_ids: {type: int64, shape: [-1]}
  chosen_labels: {type: int64, shape: [-1]}
  rejected_ids: {type: int64, shape: [-1]}
  rejected_labels: {type: int64, shape: [-1]}
