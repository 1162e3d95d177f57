"""Has a model clean a messy CSV in a sandbox, and returns a table and a plot.

OPENAI_API_KEY=... python3 examples/clean_csv.py --base-url https://api.openai.com/v1 --model MODEL examples/orders.csv
"""

import argparse
import csv
import datetime
import io
import math
import os
import sys
from pathlib import Path

import thaw
from thaw.agents import solve

COLUMNS = ["order", "date", "region", "amount"]
TASK = f"""\
orders.csv is a messy export. Write clean.csv, with commas and the columns {", ".join(COLUMNS)}: one row for each \
order that has an amount, ISO dates, regions in title case, and amounts as plain numbers (one in brackets is negative).
Print the total of each region as a table, and plot them as bars in totals.png. You have pandas and matplotlib."""


def contents(result: thaw.Result, name: str) -> bytes:
    artifact = result.artifacts.get(name)
    return (artifact and artifact.data) or b""


def problem_with_row(row: dict[str, str]) -> str | None:
    try:
        datetime.date.fromisoformat(row["date"])
        if (
            not math.isfinite(float(row["amount"]))
            or not row["region"]
            or row["region"] != row["region"].strip().title()
        ):
            raise ValueError("its amount or its region is not clean")
    except (TypeError, ValueError) as error:
        return f"clean.csv has the row {row}: {error}"
    return None


def verify(result: thaw.Result) -> str | None:
    """Runs on the host, so it only parses what the guest has made."""
    table = csv.DictReader(io.StringIO(contents(result, "clean.csv").decode(errors="replace"), newline=""))
    try:
        rows = list(table)
    except csv.Error as error:
        return f"clean.csv cannot be read: {error}"
    if table.fieldnames != COLUMNS or not rows:
        return f"clean.csv needs the columns {COLUMNS}, and rows"
    if len({row["order"] for row in rows}) < len(rows):
        return "clean.csv has an order twice"
    if not contents(result, "totals.png").startswith(b"\x89PNG"):
        return "totals.png is missing"
    return next(filter(None, map(problem_with_row, rows)), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path)
    parser.add_argument("--base-url", required=True, help="of any OpenAI-compatible endpoint")
    parser.add_argument("--model", required=True)
    parser.add_argument("--out", type=Path, default=Path("cleaned"))
    args = parser.parse_args()

    args.out.mkdir(parents=True, exist_ok=True)
    record = args.out / "attempts.jsonl"
    try:
        solution = solve(
            TASK,
            base_url=args.base_url,
            model=args.model,
            api_key=os.environ.get("OPENAI_API_KEY"),
            files={"orders.csv": args.csv},
            verify=verify,
            record=record,
        )
    except thaw.ThawError as error:
        sys.exit(str(error))
    if solution.result is None:
        sys.exit(f"no answer within the {solution.stop}; see {record}")
    for name in ("clean.csv", "totals.png"):
        (args.out / name).write_bytes(contents(solution.result, name))
    print("".join(each for each in solution.result.stdout if each.isprintable() or each == "\n"))
    print(f"Attempt {len(solution.attempts)} passed. clean.csv and totals.png are in {args.out}.")


if __name__ == "__main__":
    main()
