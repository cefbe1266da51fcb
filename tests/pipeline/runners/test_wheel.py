"""The wheel that remote workers install."""

import zipfile

import apache_beam as beam

from recordmill.pipeline.runners.wheel import build_wheel, requirements


def test_the_wheel_is_valid_and_pins_what_the_spec_needs(tmp_path):
    from pip._internal.utils.wheel import parse_wheel

    plain, more = requirements([]), requirements(["gcp", "jieba"])
    assert f"apache-beam=={beam.__version__}" in plain
    assert sorted(each.partition("==")[0] for each in set(more) - set(plain)) == ["apache-beam[gcp]", "gcsfs", "rjieba"]
    with zipfile.ZipFile(build_wheel(str(tmp_path), ["gcp", "jieba"])) as wheel:
        info, _ = parse_wheel(wheel, "recordmill")
        assert [line.split(",")[0] for line in wheel.read(f"{info}/RECORD").decode().splitlines()] == wheel.namelist()
        assert all(f"Requires-Dist: {each}\n" in wheel.read(f"{info}/METADATA").decode() for each in more)
        assert "recordmill/pipeline/commands/build.py" in wheel.namelist()
