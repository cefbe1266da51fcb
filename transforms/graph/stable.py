"""What a `stable` vocabulary extends."""

from collections.abc import Mapping
from dataclasses import replace

from recordmill.schemas.errors import RecordmillError
from recordmill.transforms.dataset.history import list_versions, newest_holders
from recordmill.transforms.text.counting import CountingRules
from recordmill.transforms.text.files import load_vocabulary


def with_parents(recipes: Mapping[str, CountingRules], dataset: str) -> dict[str, CountingRules]:
    """The `stable` recipes, each with its vocabulary in the newest version ever published, current or not."""
    stable = [name for name, rules in recipes.items() if rules.options.stable]
    extended = {}
    for name, version in newest_holders((v for v in list_versions(dataset) if v.published), stable).items():
        try:
            extended[name] = replace(recipes[name], parent=load_vocabulary(version.folder, name))
        except (FileNotFoundError, ValueError, KeyError):
            raise RecordmillError(
                f"the stable vocabulary {name} must keep the ids that it has in {version.folder}, but its files there "
                "are missing or damaged; restore them, or build once without `stable` to start afresh"
            ) from None
    return extended
