# Chats with tools in OpenAI's layout. The calls and answers are trained, but not the tools' results or `weight: 0`.
name: tool_calls
source: {format: jsonl, path: chats.jsonl}
vocabularies:
  # This tiny model has a token for each byte. Name yours, such as Qwen/Qwen3-0.6B, and write `chat: true` below.
  model: {tokenizer: {huggingface: model}}
steps:
  # The template also gets each row's `tools`.
  - tokenize: {from: messages, to: input_ids, vocabulary: model, chat: template.jinja, loss_labels: labels}
features:
  input_ids: {type: int64, shape: [-1]}
  labels: {type: int64, shape: [-1]}  # The loaders pad these with -100.
