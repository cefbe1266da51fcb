# COCO's boxes, to the layout of the TensorFlow Object Detection API. An image without boxes gets empty lists.
name: coco_boxes
source: {format: json, path: instances.json, at: images, types: {id: int64}}
steps:
  - join:
      source: {format: json, path: instances.json, at: annotations, types: {bbox: float64, area: float64}}
      key: {id: image_id}
      how: left
      prefix: box_
  - join: {source: {format: json, path: instances.json, at: categories}, key: {box_category_id: id}, how: left, prefix: class_}
  - group: {by: [id, file_name, width, height]}
  - derive:
      boxes: "[box FOR box IN box_bbox IF box IS NOT NULL]"
      xmin: "[box[1] / width FOR box IN boxes]"
      xmax: "[(box[1] + box[3]) / width FOR box IN boxes]"
      ymin: "[box[2] / height FOR box IN boxes]"
      ymax: "[(box[2] + box[4]) / height FOR box IN boxes]"
      format: "'jpeg'"
  - each:
      column: [class_name, box_category_id, box_iscrowd, box_area]
      steps:
        - derive: {$column: "$column[:len(boxes)]"}
  - load: {from: file_name, to: jpeg, as: image, root: images, encode: jpeg, exif: ignore}
  - derive: {sha256: sha256(jpeg)}
features:
  image/encoded: {type: bytes, from: jpeg}
  image/format: {type: string, from: format}
  image/filename: {type: string, from: file_name}
  image/source_id: {type: string, from: id}
  image/key/sha256: {type: string, from: sha256}
  image/height: {type: int64, from: height}
  image/width: {type: int64, from: width}
  image/object/bbox/xmin: {type: float32, shape: [-1], from: xmin}
  image/object/bbox/xmax: {type: float32, shape: [-1], from: xmax}
  image/object/bbox/ymin: {type: float32, shape: [-1], from: ymin}
  image/object/bbox/ymax: {type: float32, shape: [-1], from: ymax}
  image/object/class/text: {type: string, shape: [-1], from: class_name}
  image/object/class/label: {type: int64, shape: [-1], from: box_category_id}
  image/object/is_crowd: {type: int64, shape: [-1], from: box_iscrowd}
  image/object/area: {type: float32, shape: [-1], from: box_area}
