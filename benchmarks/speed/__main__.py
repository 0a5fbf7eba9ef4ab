"""inferfleet beside real Triton and mosec, each at its best settings, in alternating runs with answers checked."""

import argparse
import json
import os
import resource
import sys
from pathlib import Path

# For every side, and before numpy loads.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

from . import capacity, chart, measuring, report
from .contenders import Settings
from .rows import OURS, ROWS

SETTINGS, RESULTS = (Path(__file__).with_name(name) for name in ("settings.json", "results.json"))
CHART = Path(__file__).parents[2] / "docs/images/speed.svg"
NAMES = [*ROWS, "footprint"]


def read(path):
    return json.loads(path.read_text()) if path.exists() else {}


def rounded(figures):
    """Before they are shown, so that the saved ones print and draw the same."""
    return json.loads(json.dumps(figures), parse_float=lambda text: float(f"{float(text):.4g}"))


def write(path, rows):
    """One line for each side."""
    blocks = [
        f"{json.dumps(name)}: {{\n" + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in row.items()) + "\n}"
        for name, row in rows.items()
    ]
    path.write_text("{\n" + ",\n".join(blocks) + "\n}\n")


def best_settings(name, side_name):
    tries = ROWS[name].sides[side_name].tries
    if not tries:
        return best_settings(name, OURS)
    winner = read(SETTINGS).get(_searched_in(name, side_name), {}).get(side_name)
    return Settings(**winner) if winner else tries[0]


def _searched_in(name, side_name):
    """A side that two rows share is searched once."""
    return next(other for other, row in ROWS.items() if row.sides.get(side_name) is ROWS[name].sides[side_name])


def chosen_sides(name, options):
    return {key: side for key, side in ROWS[name].sides.items() if not options.sides or key in options.sides}


def measure(name, options):
    if name == "footprint":
        try:
            return {OURS: {"runs": measuring.footprint(options.rounds or 3, options.seconds or 1)}}
        except (Exception, SystemExit) as error:
            return {OURS: {"error": f"{type(error).__name__}: {error}", "runs": []}}
    sides = {key: (side, best_settings(name, key)) for key, side in chosen_sides(name, options).items()}
    sides = {key: (side, best._replace(**dict(options.set))) for key, (side, best) in sides.items()}
    return measuring.alternate(sides, options.rounds or ROWS[name].rounds, options.seconds or ROWS[name].seconds)


def search(name, options):
    for side_name, side in chosen_sides(name, options).items():
        if len(side.tries or []) < 2 or _searched_in(name, side_name) != name:
            continue
        for ranking in measuring.search(side, options.rounds or 3, options.seconds or ROWS[name].seconds):
            print(f"{name}, {side_name}")
            for settings, rate in ranking:
                print(f"  {rate:9,.0f}/s  {report.describe_settings(settings._asdict())}", flush=True)
            winners = read(SETTINGS)
            winners.setdefault(name, {})[side_name] = ranking[0][0]._asdict()
            write(SETTINGS, winners)


def setting(text):
    name, _, value = text.partition("=")
    if name not in Settings._fields:
        raise argparse.ArgumentTypeError(f"the settings are {', '.join(Settings._fields)}")
    return name, int(value)


def parse_options():
    parser = argparse.ArgumentParser(prog="speed", description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(NAMES)}; by default all, and then it saves")
    parser.add_argument("--sides", nargs="+", help="only these, such as inferfleet Triton")
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--seconds", type=float, help="of each run")
    parser.add_argument("--set", nargs="+", type=setting, default=[], metavar="NAME=N", help="such as batch=16")
    parser.add_argument("--save", action="store_true", help=f"put these rows into {RESULTS.name}, and draw the chart")
    parser.add_argument("--saved", action="store_true", help="measure nothing: print and draw the saved results")
    parser.add_argument("--search", action="store_true", help=f"find each side's best settings, for {SETTINGS.name}")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(NAMES):
        parser.error(f"no row is called {unknown.pop()!r}; there are {', '.join(NAMES)}")
    options.save |= not (options.rows or options.sides or options.set or options.saved)
    return options


def main():
    options, results, has_failed = parse_options(), read(RESULTS), False
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    if options.search:
        for name in filter(ROWS.__contains__, options.rows or ROWS):
            search(name, options)
        return
    for name in options.rows or NAMES:
        if not options.saved:
            results[name] = rounded(measure(name, options))
        if name in results:
            print(report.describe_row(name, results[name]), end="\n\n", flush=True)
            has_failed |= any("error" in side for side in results[name].values())
        if options.save:
            write(RESULTS, results)
    if options.save or options.saved:
        CHART.parent.mkdir(exist_ok=True)
        CHART.write_text(chart.draw(results))
        print(f"For docs/deploy.md:\n\n{capacity.table(results)}")
    sys.exit(has_failed)


main()
