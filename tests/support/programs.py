"""A small program that uses every feature of phases, to test each engine with."""

from dataclasses import dataclass

from recordmill.transforms.engine.phases import Delivery, Program, Task

EXPECTED = "[('even', 20), ('none', 0), ('odd', 25)] of 10, []"


@dataclass
class Classify(Task):
    writes = ("by parity", "seen", "never", "unread")

    def start(self):
        self.seen = 0

    def process(self, element):
        self.seen += 1
        yield "by parity", ("odd" if element[1] % 2 else "even", element[1])
        yield "unread", element

    def finish(self):
        yield "seen", self.seen


def sample_program(path):
    """Return a program that writes `EXPECTED` to a file."""

    def report(_, sums, seen, never):
        path.write_text(f"{sorted(sums)} of {sum(seen)}, {never}")
        return ()

    program = Program()
    numbers = program.create("numbers", [(number // 2, number) for number in range(10)])
    program.create("by parity", [("none", 0)])
    program.add("classify", Classify(), numbers, Delivery.SPREAD)
    sums = program.flat_map("sums", lambda group: [(group[0], sum(group[1]))], "by parity", Delivery.GROUPED)
    program.flat_map("idle", lambda _: 1 / 0, "never")
    program.flat_map("report", report, program.once("report"), sides=[sums, "seen", "never"])
    return program
