# Readings of several sensors, to windows of four values and the one that follows. The last days are the test split.
name: sensor_windows
source: {format: csv, path: readings.csv, types: {time: timestamp}}
steps:
  - derive: {part: "if(time < TIMESTAMP '2025-03-05', 'train', 'test')"}
  - scale: {from: temperature, how: z_score}
  - window: {by: sensor, order_by: time, size: 5}
  - derive: {history: "temperature[:4]", target: "temperature[5]", start: "time[1]"}
features:
  sensor: string
  start: int64
  history: {type: float32, shape: [4]}
  target: float32
splits: {column: part, names: [train, test]}
