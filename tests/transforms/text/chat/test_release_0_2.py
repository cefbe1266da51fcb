"""Serving the chats of a version that release 0.2 built."""

import json
from pathlib import Path
from types import SimpleNamespace

from recordmill.loaders import open_dataset
from support.chats import byte_model, chat, each_turn, shown
from support.texts import text_spec


def test_a_version_of_release_0_2_is_served_as_it_was_built(mill):
    template = "{{ 'T' if tools }}" + each_turn("<go>@:", "<think>@")
    step = {"chat": template, "loss_mask": "loss", "start": True}
    row = chat("q", "a", "r", "b") | {"tools": [{"name": "f"}]}
    row["text"][1]["weight"] = 0
    built = mill.build(text_spec(mill, [row], byte_model(mill), step))
    path = Path(open_dataset(built.folder).path) / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"release": "0.2.0"}))
    served = SimpleNamespace(records=open_dataset(built.folder).transform([row]))
    assert shown(served) == ["<go><go>q:<think>[a]<go>r:<think>[b]"]
