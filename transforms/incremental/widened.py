"""Types that only later files show are found here without reading all the input again.

Widening goes in source order: the first value settles a field's kind, and the first object the order of its fields.
The files that widened the last build's types therefore give the same types again only if the head and those files are
as they were, and no new file before them adds something first.
"""

from recordmill.schemas.manifest import Manifest
from recordmill.schemas.parts import Widenings
from recordmill.transforms.incremental.parts import digest_of, divide, identity_of, joined_part
from recordmill.transforms.incremental.recipe import recipe_of
from recordmill.transforms.plan.plan import Plan


def widenings_of(by_head: Plan, paths: set[str]) -> Widenings:
    """Describe for a later build how the files at `paths` widened the types of a plan that was made from the head."""
    if not paths:
        return Widenings()
    files = [digest_of(identity_of(file)) for file in by_head.inputs.all_files if file.path in paths]
    return Widenings(head=_head_digest(by_head), files=files)


def files_to_read(by_head: Plan, earlier: Widenings, current: Manifest | None) -> frozenset[str]:
    """Return the paths of the files to read for their types, or none if the build must find out for itself."""
    if not (earlier.files and current and current.parts) or earlier.head != _head_digest(by_head):
        return frozenset()
    files, wanted = by_head.inputs.all_files, set(earlier.files)
    widening = [index for index, file in enumerate(files) if digest_of(identity_of(file)) in wanted]
    if len(widening) != len(earlier.files):
        return frozenset()
    unchanged = {part.digest for part in current.parts}
    new_parts = (part for part in divide(by_head.inputs.files, by_head.spec) if part.digest not in unchanged)
    before = [index for part in new_parts for index in part.listed_as if index < widening[-1]]
    return frozenset(files[index].path for index in (*widening, *before))


def _head_digest(by_head: Plan) -> str:
    return digest_of(recipe_of(by_head, joined_part(by_head.inputs)))
