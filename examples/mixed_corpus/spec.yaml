# A pre-training corpus for Grain: two sources without duplicates or test questions, mixed 70:30 by tokens, and packed.
name: mixed_corpus
sources: # The column `_source` holds the name.
  web: {format: jsonl, path: web/*.jsonl.zst}
  math: {format: parquet, path: math/*.parquet, steps: [{derive: {text: question || ' ' || answer}}]}
vocabularies: {gpt2: {tokenizer: {huggingface: openai-community/gpt2}}}
steps:
  - near_dedupe: {from: text, similarity: 0.8}
  - decontaminate: {from: text, source: {format: jsonl, path: test.jsonl}, column: question}
  - tokenize: {from: text, to: input_ids, vocabulary: gpt2, end: true}
  - resample: {by: _source, shares: {web: 0.7, math: 0.3}, weight: len(input_ids)}
  - pack: {columns: [input_ids], length: 1024, how: concatenate, shuffle: true}
features: {input_ids: {type: int64, shape: [1024]}}
output: {format: arrayrecord, shuffle: true}
