# A census table with gaps, to numbers and ids that are fitted on the training split.
name: census
source: {format: csv, path: people.csv, missing: ["?"], types: {capital_gain: float64}}
vocabularies:
  employer: {unknown: token}
  education: {unknown: token}
  income: {tokens: [low, high]}
steps:
  - fill: {from: age, with: median}
  - bucketize: {from: age, to: age_group, buckets: 4}
  - derive: {capital_gain: log1p(capital_gain)}
  - each:
      column: [age, capital_gain, hours]
      steps:
        - scale: {from: $column, to: $column_z, how: z_score}
  - fill: {from: employer, with: commonest}
  - each: {column: [employer, education, income], steps: [{lookup: {from: $column, to: $column, vocabulary: $column}}]}
  - hash: {from: occupation, buckets: 32}
features:
  age_z: float32
  capital_gain_z: float32
  hours_z: float32
  age_group: int64
  employer: int64
  education: int64
  occupation: int64
  income: int64
splits: {fractions: {train: 0.8, test: 0.2}}
