"""Reading a source into Python values, without steps or the encoder."""

from dataclasses import dataclass, replace

from pydantic import TypeAdapter

from recordmill.schemas.output import Limits
from recordmill.schemas.sources import Source
from recordmill.transforms.accounting.counter import RowCounter
from recordmill.transforms.rows.batch import file_and_line
from recordmill.transforms.sources.batches import read_batches
from recordmill.transforms.sources.columns import ColumnUse, resolve_columns
from recordmill.transforms.sources.listing import list_files
from recordmill.transforms.sources.reader import FILE_COLUMN, ReadPlan
from recordmill.transforms.sources.tasks import plan_tasks, tasks_in_order
from support.direct import first_rejects


@dataclass
class Read:
    batches: list
    rejects: list

    def __getitem__(self, name):
        return [value for batch in self.batches for value in batch.columns[name].to_pylist()]

    @property
    def rows(self):
        names = [name for name in self.batches[0].columns if name != FILE_COLUMN]
        return [dict(zip(names, row, strict=True)) for row in zip(*(self[name] for name in names), strict=True)]

    @property
    def lines(self):
        return [file_and_line(int(position))[1] for batch in self.batches for position in batch.position]

    @property
    def reasons(self):
        return [(reject["line"], reject["reason"]) for reject in self.rejects]


def read_source(path, use=(), *, whole=False, limits=(), **source):
    """Read a source. `use` lists the columns or expressions that a spec would name; `whole` reads the others too."""
    options = TypeAdapter(Source).validate_python({"path": str(path), **source})
    files, counter = list_files(options, "/"), RowCounter()
    wants = [ColumnUse(text, (text.split(".")[0],), ()) for text in use]
    read_plan = ReadPlan(options, limits=Limits(**dict(limits)), types=dict(options.types))
    read_plan = resolve_columns(read_plan, files, wants, [])
    if use and read_plan.seen and not whole:
        read_plan = replace(read_plan, columns=read_plan.required)
    tasks = tasks_in_order(read_plan, plan_tasks(read_plan, files))
    batches = [batch for task in tasks for batch in read_batches(read_plan, task, counter)]
    rejects = first_rejects(counter, [file.name for file in files], None)
    return Read(batches, [{key: value for key, value in reject.items() if key != "file"} for reject in rejects])
