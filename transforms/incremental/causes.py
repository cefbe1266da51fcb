"""Converting an unchanged part again is costly, so the build says why it did."""

from collections.abc import Iterator, Sequence

from recordmill.schemas.fitted import FittedValues
from recordmill.transforms.dataset.part_changes import some_names
from recordmill.transforms.incremental.jobs import PartListing
from recordmill.transforms.incremental.outcomes import MEDIA, Outcome
from recordmill.transforms.incremental.recipe import TYPE_OF


def cause_of(outcome: Outcome, listing: PartListing) -> str:
    """Say why a part whose files have not changed was converted."""
    if listing.forced:
        return "the build was forced"
    if outcome.changed:
        return f"{some_names(outcome.changed)} changed"
    if not listing.old_recipe:
        return "the current version kept no parts that can be used"
    changes = _recipe_changes(listing)
    return f"{changes[0]} changed" if changes else "its files in the current version are missing or damaged"


def refit_warnings(
    listing: PartListing, outcomes: Sequence[Outcome], old: Sequence[FittedValues], new: Sequence[FittedValues]
) -> Iterator[str]:
    """Warn where unchanged parts were converted only because values were fitted anew. `outcomes` has one a part."""
    pairs = zip(listing.parts, outcomes, strict=True)
    redone = [outcome for part, outcome in pairs if part.change == "unchanged" and not outcome.reused]
    # No setting spares a part whose media changed, or that has a token which a stable vocabulary has gained.
    unavoidable = listing.growing | {MEDIA}
    refitted = [outcome for outcome in redone if outcome.changed and unavoidable.isdisjoint(outcome.changed)]
    if refitted:
        before, after = ({each.step: each for each in values} for values in (old, new))
        changes = []
        for name in dict.fromkeys(name for outcome in refitted for name in outcome.changed):
            if name in before and name in after:
                name = f"{after[name].title} (from {before[name].in_words()} to {after[name].in_words()})"
            changes.append(name)
        yield (
            f"{_converted(len(refitted))} because new data changed {some_names(changes)}; `fitted_from: current` keeps "
            "the current version's vocabularies and fitted values, so that only new parts are converted"
        )
    first_change = next(iter(_recipe_changes(listing)), "")
    if redone and not listing.forced and first_change.startswith(TYPE_OF) and first_change in listing.recipe:
        types = f"from {listing.old_recipe.get(first_change)} to {listing.recipe[first_change]}"
        yield (
            f"{_converted(len(redone))} because {first_change}, which is inferred from the data, went {types}; "
            "declare it in the source's `types` to keep it"
        )


def _recipe_changes(listing: PartListing) -> list[str]:
    """Return the pieces that differ from the current version's. One that comes earlier may explain those after it."""
    old, new = listing.old_recipe, listing.recipe
    return [piece for piece in new | old if old and old.get(piece) != new.get(piece)]


def _converted(count: int) -> str:
    return "1 unchanged part was converted again" if count == 1 else f"{count:,} unchanged parts were converted again"
