# Protein sequences from FASTA, an id for each amino acid.
name: proteins
source:
  format: fasta
  path: proteins.fasta
vocabularies:
  amino_acids: {tokenizer: characters, order: alphabetical}
steps:
  - derive: {sequence: upper(sequence)}
  - tokenize: {from: sequence, to: primary, vocabulary: amino_acids}
  - derive: {protein_length: len(sequence)}
features:
  id: string
  protein_length: {type: int64, shape: [1]}
feature_lists:
  primary: {type: int64, shape: [1]}
