"""Runs each fuzz target in a process of its own. An input that breaks a property is saved as crash-*."""

import argparse
import subprocess
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["mrtr_state", "json"]):
    from .seeds import SEEDS, WORDS
    from .targets import TARGETS

parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"any of {', '.join(TARGETS)} (default: all)")
parser.add_argument("--seconds", type=int, default=600, help="for each target (default: %(default)s)")
parser.add_argument("--seed", type=int, default=0, help="default: a random one")
options = parser.parse_args()
if not set(options.targets) <= set(TARGETS):
    parser.error(f"the targets are {', '.join(TARGETS)}")

if len(options.targets) != 1:
    flags = [f"--seconds={options.seconds}", f"--seed={options.seed}"]
    sys.exit(any(subprocess.call([sys.executable, "-m", "fuzz", name, *flags]) for name in options.targets or TARGETS))

(name,) = options.targets
corpus = Path(__file__).with_name("corpus") / name
corpus.mkdir(parents=True, exist_ok=True)
for number, seed in enumerate(SEEDS[name]):
    (corpus / f"seed-{number}").write_bytes(seed)
words = corpus.with_suffix(".dict")
words.write_text("".join('"{}"\n'.format("".join(f"\\x{byte:02x}" for byte in word.encode())) for word in WORDS))
flags = [f"-max_total_time={options.seconds}", f"-seed={options.seed}", f"-dict={words}", "-timeout=10", "-verbosity=0"]
print(f"Fuzzing {name}", flush=True)
atheris.Setup([name, *flags, "-print_final_stats=1", str(corpus)], TARGETS[name])
atheris.Fuzz()
