"""Make this example's inputs again: `python examples/mixed_corpus/make_inputs.py`. All of them are synthetic."""

import json
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

HERE = Path(__file__).resolve().parent
PEOPLE = ["The miller", "A baker", "The ferryman", "Our neighbour", "A weaver", "The smith", "A shepherd", "The cook"]
DEEDS = ["carried", "weighed", "counted", "sold", "mended", "painted", "found", "stacked", "borrowed", "washed"]
THINGS = ["sacks", "baskets", "barrels", "ropes", "lanterns", "planks", "jars", "wheels", "nets", "stones"]
PLACES = ["by the river", "at the market", "in the barn", "before dawn", "on the bridge", "after the rain"]


def page(draw: random.Random) -> str:
    return " ".join(
        f"{draw.choice(PEOPLE)} {draw.choice(DEEDS)} {draw.randint(2, 99)} {draw.choice(THINGS)} {draw.choice(PLACES)}."
        for _ in range(draw.randint(10, 20))
    )


def problem(draw: random.Random) -> dict[str, str]:
    person, things, first, second = draw.choice(PEOPLE), draw.choice(THINGS), draw.randint(2, 999), draw.randint(2, 999)
    return {
        "question": f"{person} has {first} {things} and buys {second} more. How many {things} are there now?",
        "answer": f"{first} + {second} = {first + second}",
    }


def json_lines(rows: list[dict[str, str]]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


if __name__ == "__main__":
    draw = random.Random(1)
    pages, problems, tests = (
        [page(draw) for _ in range(40)],
        [problem(draw) for _ in range(80)],
        [problem(draw) for _ in range(5)],
    )
    pages += [f"Home | {pages[2]} Share this page.", pages[9].upper(), f"{page(draw)} {tests[0]['question']}"]
    problems += [problems[4], tests[1]]
    for folder in ("web", "math"):
        (HERE / folder).mkdir(exist_ok=True)
    for part, texts in enumerate((pages[:20], pages[20:])):
        content = json_lines([{"text": text} for text in texts])
        (HERE / f"web/part-{part}.jsonl.zst").write_bytes(pa.compress(content, "zstd", asbytes=True))
    pq.write_table(pa.Table.from_pylist(problems), HERE / "math/problems.parquet")
    (HERE / "test.jsonl").write_bytes(json_lines(tests))
