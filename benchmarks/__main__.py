"""Runs Tunewright and its peers on the same recipe and data, and prints a Markdown table for each row.

    python -m benchmarks --list
    python -m benchmarks chat dpo --data LLaMA-Factory/data

Every ratio is between runs of one command, and above 1 when Tunewright is ahead. `tunewright:compiled` stands for the
steady state of a long run on a CPU, which is compiled unasked. A peer's `:tuned` run is no longer the user's recipe.
"""

import argparse
import json
import shutil
import sys
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.figures import Figures, markdown, trainer_of, with_ratios
from benchmarks.job import Job
from benchmarks.launching import PEERS, Bench, Failure, card_capped, has_card, peer_python
from benchmarks.models import SHAPES
from benchmarks.rows import ROWS


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", metavar="ROW")
    parser.add_argument("--list", action="store_true", help="show the rows, with their contenders on this machine")
    parser.add_argument("--data", type=Path, metavar="DIR", help="a copy of LLaMA-Factory's data folder")
    parser.add_argument("--runs", nargs="+", metavar="CONTENDER", help="such as tunewright unsloth:tuned")
    for peer in PEERS:
        hint = "the command that starts its Python; by default it is installed in .peers/"
        parser.add_argument(f"--{peer}", metavar="PYTHON", help=hint)
    parser.add_argument("--model", help=f"in place of the row's: a name, a folder or one of {', '.join(SHAPES)}")
    parser.add_argument("--minutes", type=float, default=9.5, help="the time limit of each row (default: %(default)s)")
    parser.add_argument("--out", type=Path, default=Path("saves/benchmarks"), help="each row replaces its folder here")
    options = parser.parse_args()
    if unknown := [name for name in options.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]}; --list shows them")
    if not (options.list or (options.rows and options.data and (options.data / "alpaca_en_demo.json").exists())):
        parser.error("name a row, and give --data a folder that has alpaca_en_demo.json and the other demo files")
    return options


def contenders_of(job: Job, asked: list[str] | None) -> list[str]:
    if asked:
        return [name for name in asked if name in job.contenders]
    return [name for name in job.contenders if name not in job.optional]


def listing(gpu: bool) -> str:
    lines = ["| Row | Work | Model | Minutes | Contenders, and (those that --runs can add) |", "|---" * 5 + "|"]
    for name, row in ROWS.items():
        if job := row.gpu if gpu else row.cpu:
            names = " ".join(f"({each})" if each in job.optional else each for each in job.contenders)
            lines.append(f"| {name} | {row.about} | {job.model} | {job.minutes} | {names} |")
        else:
            lines.append(f"| {name} | {row.about} | | | only on a {'CPU' if gpu else 'card'} |")
    return "\n".join(lines)


def measured(job: Job, bench: Bench, contenders: list[str]) -> dict[str, Figures]:
    shutil.rmtree(bench.folder, ignore_errors=True)
    bench.folder.mkdir(parents=True)
    bench.model(job.model)
    results: dict[str, Figures] = {}
    try:
        job.prepare(bench)
        with card_capped(job.cap_gib):
            for contender in contenders:
                results[contender] = _attempt(job, bench, contender)
    except Failure as failure:
        return {contender: {"failure": f"preparation {failure}"} for contender in contenders}
    job.compare(results)
    return with_ratios(results, job.columns[0])


def _attempt(job: Job, bench: Bench, contender: str) -> Figures:
    try:
        figures = job.measure(bench, contender)
    except Failure as failure:
        figures = {"failure": str(failure)}
    except (OSError, KeyError, ValueError) as error:
        figures = {"failure": f"left no readable results: {error!r}"}
    print(f"{bench.row}, {contender}: {figures.get('failure') or job.columns[0].cell(figures)}", file=sys.stderr)
    return figures


def main() -> None:
    options, gpu = arguments(), has_card()
    if options.list:
        print(listing(gpu))
        return
    for name in options.rows:
        row = ROWS[name]
        job = row.gpu if gpu else row.cpu
        if not job or not (contenders := contenders_of(job, options.runs)):
            print(f"\n### {name}\n\nNothing to run on this machine; see --list.")
            continue
        job = replace(job, model=options.model or job.model)
        peers = PEERS.keys() & map(trainer_of, contenders)
        pythons = {peer: peer_python(peer, getattr(options, peer)) for peer in peers}
        deadline = time.monotonic() + 60 * options.minutes
        bench = Bench(options.data.resolve(), options.out.resolve(), name, gpu, pythons, deadline)
        results = measured(job, bench, contenders)
        record = {"row": name, "model": job.model, "gpu": gpu, "target": row.target, "runs": results}
        (bench.folder / "results.json").write_text(json.dumps(record, indent=2))
        print(f"\n### {name}\n\n{row.about}. Model: {job.model}. Target: {row.target}.\n")
        print(markdown(results, job.columns))
        if any("compiled" in contender for contender in contenders):
            print("\n`compiled` is forced here, and stands for the steady state of a long run.")
        sys.stdout.flush()


if __name__ == "__main__":
    main()
