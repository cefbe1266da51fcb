"""The examples that fit or sample, against NumPy and plain Python."""

import csv
import hashlib
import json
import runpy
from collections import Counter

import numpy as np
import pytest

from recordmill.loaders import open_dataset
from support.example_builds import EXAMPLES, built_example


@pytest.fixture
def example(tmp_path_factory):
    return lambda name: built_example(EXAMPLES / name / "spec.yaml", tmp_path_factory)


def values(built, name, split="train"):
    return [value for [value] in built.column(name, split)]


def z_scores(numbers, fitted_on=None):
    fitted_on = numbers if fitted_on is None else fitted_on
    return ((numbers - fitted_on.mean()) / fitted_on.std()).astype(np.float32).tolist()


def test_census_trains_and_serves(example):
    import keras

    built = example("census")
    for name in ("age_z", "capital_gain_z", "hours_z"):
        assert (np.mean(values(built, name)), np.std(values(built, name))) == pytest.approx((0, 1), abs=1e-6)
    keras.utils.set_random_seed(0)
    script, dataset = runpy.run_path(str(EXAMPLES / "training/classify_table.py")), open_dataset(built.dataset)
    model, request = script["train"](dataset, 15), script["REQUEST"]
    young = request | {"age": "19", "education": "school", "hours": 20}
    assert script["serve"](dataset, model, young) < 0.5 < script["serve"](dataset, model, request)


def test_ad_clicks(example):
    built = example("ad_clicks")
    rows = [line.split("\t") for line in (EXAMPLES / "ad_clicks/day_0.tsv").read_text().splitlines()]
    numbers = np.array([float(row[2] or "nan") for row in rows])
    filled = np.where(np.isnan(numbers), np.nanmedian(numbers), numbers)
    assert values(built, "I2") == z_scores(np.log1p(np.maximum(filled, 0)))
    counts, size = Counter(row[4] for row in rows), built.manifest["vocabularies"]["C1"]["size"]
    assert [size <= index < size + 4 for index in values(built, "C1")] == [counts[row[4]] < 2 for row in rows]


def test_sensor_windows(example):
    rows = list(csv.DictReader((EXAMPLES / "sensor_windows/readings.csv").read_text().splitlines()))
    readings = np.array([float(row["temperature"]) for row in rows])
    scaled = z_scores(readings, readings[:32])
    for split, part in (("train", scaled[:32]), ("test", scaled[32:])):
        found = [record["history"] + record["target"] for record in example("sensor_windows").records(split)]
        assert found == [part[start : start + 10 : 2] for start in range(len(part) - 8)]


def test_balanced_classes(example):
    train, test = (Counter(values(example("balanced_classes"), "label", split)) for split in ("train", "test"))
    assert (train, test) == ({0: 24, 1: 24, 2: 24}, {0: 4, 1: 2, 2: 10})


def test_coco_boxes(example):
    coco, records = json.loads((EXAMPLES / "coco_boxes/instances.json").read_text()), example("coco_boxes").records()
    for image, record in zip(coco["images"], records, strict=True):
        boxes = [box for box in coco["annotations"] if box["image_id"] == image["id"]]
        jpeg = (EXAMPLES / "coco_boxes/images" / image["file_name"]).read_bytes()
        assert (record["image/encoded"], record["image/source_id"]) == ([jpeg], [str(image["id"]).encode()])
        assert record["image/key/sha256"] == [hashlib.sha256(jpeg).hexdigest().encode()]
        assert record["image/object/bbox/ymax"] == [(box["bbox"][1] + box["bbox"][3]) / 8 for box in boxes]
        assert record["image/object/class/text"] == [[b"kite", b"boat"][box["category_id"] - 1] for box in boxes]
        assert record["image/object/is_crowd"] == [box["iscrowd"] for box in boxes]


def test_scaled_and_bucketized_taxi_trips_match_numpy(mill, data):
    path, names = data / "tabular/chicago_taxi.csv", ["fare", "trip_miles", "trip_seconds", "pickup_latitude"]
    each = [
        {"fill": {"from": "$column", "with": "mean"}},
        {"scale": {"from": "$column", "to": "$column_z", "how": "z_score"}},
        {"bucketize": {"from": "$column", "to": "$column_bucket", "buckets": 10}},
    ]
    features = {f"{name}_z": "float32" for name in names} | {f"{name}_bucket": "int64" for name in names}
    source, steps = {"format": "csv", "path": str(path)}, [{"each": {"column": names, "steps": each}}]
    built = mill.build({"source": source, "steps": steps, "features": features}, workers=2)
    rows, records = list(csv.DictReader(path.read_text().splitlines())), built.records()
    for name in names:
        numbers = np.array([float(row[name] or "nan") for row in rows])
        numbers = np.where(np.isnan(numbers), np.nanmean(numbers), numbers)
        assert [r[f"{name}_z"][0] for r in records] == pytest.approx(z_scores(numbers), rel=2e-7, abs=1e-12)
        buckets = np.array([r[f"{name}_bucket"][0] for r in records])
        starts, repeats = np.unique(np.sort(numbers)[np.arange(10) * len(numbers) // 10], return_counts=True)
        if len(starts) == 10:
            assert buckets.tolist() == np.searchsorted(starts[1:], numbers, side="right").tolist()
        for frequent in starts[repeats > 1]:
            assert set(numbers[np.isin(buckets, buckets[numbers == frequent])]) == {frequent}
        assert (np.diff(buckets[np.argsort(numbers)]) >= 0).all()
        assert set(buckets) == set(range(10))
