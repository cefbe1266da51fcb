# A click log in Criteo's layout. For the real one, write I1..I13 and C1..C26.
name: ad_clicks
source: {format: tsv, path: day_*.tsv, columns: [label, I1..I3, C1..C4], types: {I1..I3: float64}}
vocabularies:
  C1..C4: {order: frequency, min_count: 2, unknown: {buckets: 4}}
steps:
  - each:
      column: I1..I3
      steps:
        - fill: {from: $column, with: median}
        - derive: {$column: "log1p(greatest($column, 0))"}
        - scale: {from: $column, how: z_score}
  - each: {column: C1..C4, steps: [{lookup: {from: $column, to: $column, vocabulary: $column}}]}
features: {label: int64, I1..I3: float32, C1..C4: int64}
