# ShareGPT's conversations, packed for fine-tuning. Its from, value, human and gpt need no renaming.
name: sharegpt
source: {format: json, path: conversations.json}
vocabularies:
  # This tiny model has a token for each byte. Name yours, such as HuggingFaceTB/SmolLM2-135M-Instruct.
  model: {tokenizer: {huggingface: model}}
steps:
  - tokenize: {from: conversations, to: input_ids, vocabulary: model, chat: true, loss_labels: labels}
  # No chat is cut: one that is longer than `length` is rejected.
  - pack: {columns: [input_ids, labels], length: 256, how: whole, positions: position_ids}
features:
  input_ids: {type: int64, shape: [256]}
  labels: {type: int64, shape: [256]}        # The id on each answer, and -100 elsewhere and on padding.
  position_ids: {type: int64, shape: [256]}  # From 0 in each chat.
