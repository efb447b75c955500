"""Runs the benchmarks, and prints their tables as Markdown. Only counts are asserted, never times."""

import argparse
import asyncio
from functools import partial

from . import approvals, flows, growth, once, steps, tokens, wrap

SECTIONS = {
    "tokens": tokens.run,
    "flows": flows.run,
    "wrap": wrap.run,
    "steps": steps.run,
    "once": once.run,
    "approvals": approvals.run,
    "growth": growth.of_one_flow,
    "redis": partial(growth.of_the_store, "Redis"),
    "sqlite": partial(growth.of_the_store, "SQLite"),
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)} (default: all)")
parser.add_argument("--quick", action="store_true", help="a few rounds, to check the counts")
parser.add_argument("--chart", metavar="FILE", help="draw tokens and flows; needs matplotlib")
options = parser.parse_args()
names = options.sections or list(SECTIONS)
if not set(names) <= set(SECTIONS) or (options.chart and not {"tokens", "flows"} <= set(names)):
    parser.error(f"the sections are {', '.join(SECTIONS)}, and a chart needs tokens and flows")

figures = {name: asyncio.run(SECTIONS[name](options.quick)) for name in names}
if options.chart:
    from .chart import draw

    draw(options.chart, figures["tokens"], figures["flows"])
