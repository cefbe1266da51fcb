# Short clips in one array of shape (clips, frames, 4, 4, 3). Each frame is a step, flattened.
name: moving_objects
source:
  format: npz
  path: clips.npz
feature_lists:
  moving_objs: {type: float32, shape: [48], from: frames}
