"""What became of every row: kept, dropped and why, cut, or left out."""

from collections import Counter
from collections.abc import Iterator

from pydantic import BaseModel

from tunewright.data.conversation import NO_PREFERENCE
from tunewright.data.layouts.layout import EMPTY_ANSWER
from tunewright.data.sources.row import row_name
from tunewright.errors import DataError

EXAMPLES = 3
MOST_KINDS = 50  # reasons and field names quote the data, so a file could have as many as it has rows
TOLERATED_LOSS = 0.1


class Drop(BaseModel):
    count: int = 0
    examples: list[tuple[int, int]] = []  # row number and line of the first few
    detail: str = ""  # of the first


class FileTally(BaseModel):
    """Holds no path of its own file, so that it stays true in the cache when the file is moved."""

    rows: int = 0  # seen in the file
    kept: int = 0
    drops: dict[str, Drop] = {}
    cut_rows: int = 0
    cut_tokens: int = 0
    dropped_turns: int = 0
    remarks: Counter[str] = Counter()  # each completes "N rows ..."
    notes: list[str] = []  # each completes "FILE ..."
    fields: dict[str, bool] = {}  # whether each was used

    @property
    def dropped(self) -> int:
        return sum(drop.count for drop in self.drops.values())

    @property
    def faulty(self) -> int:
        return sum(drop.count for reason, drop in self.drops.items() if reason not in NO_PREFERENCE)

    def drop(self, reason: str, count: int, examples: list[tuple[int, int]], detail: str = "") -> None:
        if reason not in self.drops and len(self.drops) >= MOST_KINDS:
            reason = "other faults"
        drop = self.drops.setdefault(reason, Drop(detail=detail))
        drop.count += count
        drop.examples += examples[: EXAMPLES - len(drop.examples)]

    def see_fields(self, fields: dict[str, bool]) -> None:
        for name, used in fields.items():
            if used or len(self.fields) < MOST_KINDS:
                self.fields[name] = used or self.fields.get(name, False)

    def add(self, later: "FileTally") -> None:
        self.kept += later.kept
        self.cut_rows += later.cut_rows
        self.cut_tokens += later.cut_tokens
        self.dropped_turns += later.dropped_turns
        self.remarks += later.remarks
        self.see_fields(later.fields)
        for reason, drop in later.drops.items():
            self.drop(reason, drop.count, drop.examples, drop.detail)

    def drop_lines(self, file: str) -> list[str]:
        lines = []
        for reason, drop in sorted(self.drops.items(), key=lambda item: -item[1].count):
            places = ", ".join(row_name(*example) for example in drop.examples)
            more = ", ..." if drop.count > len(drop.examples) else ""
            lead_in = ", first: " if drop.count > 1 else ": "
            detail = lead_in + drop.detail if drop.detail else ""
            lines.append(f"{counted(drop.count, 'row')} of {file} ({places}{more}): {reason}{detail}")
        return lines


class DatasetReport(BaseModel):
    name: str
    purpose: str  # train or eval
    files: dict[str, FileTally]
    notes: list[str] = []

    def total(self, count: str) -> int:
        return sum(getattr(tally, count) for tally in self.files.values())

    def check(self) -> None:
        """Refuses a data set that has lost too much to be what the user meant."""
        for file, tally in self.files.items():
            read = tally.kept + tally.dropped
            if tally.faulty > TOLERATED_LOSS * read or (tally.dropped and not self.total("kept")):
                raise DataError(
                    f"{tally.dropped:,} of {counted(read, 'row')} in {file} cannot be trained on, over a tenth:"
                    + "".join(f"\n  {line}" for line in tally.drop_lines(file)[:4]),
                    "Change the setting that is named above, if one is, or else correct or remove those rows. "
                    "Fields with other names go under `columns` in dataset_info.json.",
                )
        if not self.total("kept"):
            raise DataError(f"{', '.join(self.files)} holds no rows, so there is nothing to learn.")
        if sum(tally.remarks[EMPTY_ANSWER] for tally in self.files.values()) == self.total("kept"):
            raise DataError(f"Every answer in {', '.join(self.files)} is empty, so there is nothing to learn.")

    def warnings(self) -> Iterator[str]:
        for file, tally in self.files.items():
            yield from (f"{file} {note}." for note in tally.notes)
            yield from (f"Dropped {line}" for line in tally.drop_lines(file))
            yield from (f"{counted(count, 'row')} of {file} {remark}." for remark, count in tally.remarks.items())
        if rows := self.total("cut_rows"):
            turns = self.total("dropped_turns")
            yield (
                f"cutoff_len cut {counted(rows, 'row')} of {self.name}, by {counted(self.total('cut_tokens'), 'token')}"
                + (f", dropping {counted(turns, 'whole turn')}." if turns else ".")
            )
        yield from self.notes


class DataReport(BaseModel):
    datasets: list[DatasetReport] = []
    notes: list[str] = []  # from the encoder and from mixing

    def warnings(self) -> list[str]:
        lines = [line for dataset in self.datasets for line in dataset.warnings()]
        return list(dict.fromkeys(lines))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
