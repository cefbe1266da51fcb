# Packed instruction tuning: whole chats lie side by side, and the loss covers only what the assistant says.
name: instruction_tuning
source: {format: jsonl, path: chats.jsonl}
vocabularies:
  # This tiny model has a token for each byte. Name yours, such as HuggingFaceTB/SmolLM2-135M-Instruct.
  model: {tokenizer: {huggingface: model}}
steps:
  - tokenize: {from: messages, to: input_ids, vocabulary: model, chat: true, loss_mask: loss_mask}
  - pack:
      columns: [input_ids, loss_mask]
      length: 256
      how: whole
      segment_ids: segment_ids  # Attention must stay within a segment.
      positions: positions
features:
  input_ids: {type: int64, shape: [256]}
  loss_mask: {type: int64, shape: [256]}
  segment_ids: {type: int64, shape: [256]}
  positions: {type: int64, shape: [256]}
