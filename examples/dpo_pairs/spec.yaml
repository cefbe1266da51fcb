# Preference pairs for DPO. The prompt and each answer form one chat, in which only that answer is trained.
name: dpo_pairs
source: {format: jsonl, path: pairs.jsonl}
vocabularies:
  # This tiny model has a token for each byte. Name yours, such as HuggingFaceTB/SmolLM2-135M-Instruct.
  model: {tokenizer: {huggingface: model}}
steps:
  - tokenize: {from: [prompt, chosen], to: chosen_ids, vocabulary: model, chat: true, loss_labels: chosen_labels}
  - tokenize: {from: [prompt, rejected], to: rejected_ids, vocabulary: model, chat: true, loss_labels: rejected_labels}
features:
  chosen_ids: {type: int64, shape: [-1]}
  chosen_labels: {type: int64, shape: [-1]}
  rejected_ids: {type: int64, shape: [-1]}
  rejected_labels: {type: int64, shape: [-1]}
