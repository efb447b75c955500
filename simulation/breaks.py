"""`python -m simulation.breaks`: spoils one rule at a time in a copy of the source, and expects a failure.

A break that goes unnoticed is a hole in the world or in the judge.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import mrtr_state

SOURCE = Path(mrtr_state.__file__).parent

_OF_FAILURES = {
    "a flow goes on without a segment": (
        "flow/runner.py",
        "            claim.note(found.summary)\n",
        "            return Archive(Journal())\n",
    ),
    "a flow is undone while a step is in doubt": (
        "flow/failing.py",
        "bool(journal.in_doubt()),",
        "False,",
    ),
    "a flow is undone while its last step stands": ("flow/failing.py", "and undos.follow_the_last_step,", ","),
    "undos run oldest first": (
        "flow/undos.py",
        "self._added[journal.undos_added - journal.undos_run - 1]",
        "self._added[journal.undos_run]",
    ),
    "a failing flow goes forward after a crash": (
        "flow/replayer.py",
        "if self.journal.failing and not self.is_undoing:",
        "if False:",
    ),
    "a rollback does not fence a paused worker off": ("flow/receipts.py", "        if fences:", "        if False:"),
    "a failed undo is called done": ("flow/failing.py", "if not self._journal.undos_left():", "if True:"),
    "a flow that has ended in doubt is not listed": (
        "core/ledger/operator.py",
        " or (seen.record is not None and seen.record.is_stuck)",
        "",
    ),
    "a stuck record lapses": ("core/ledger/records.py", "if record.may_need_a_person:", "if False:"),
}
BREAKS = {
    "a takeover skips the gate": (
        "gate/extension.py",
        "return self._request.token is None and self._start.continuation.is_blank",
        "return self._request.token is None and self._start.continuation.is_blank and not self._start.dead",
    ),
    "a no counts as a yes": ("gate/extension.py", "if answers.get(KEY) != YES:", "if not answers.get(KEY):"),
    "a token is good for any user": (
        "core/tokens/binding.py",
        "if self.principal != presented.principal:",
        "if False:",
    ),
    "a key is shared by all users": (
        "core/idempotency.py",
        "digest(audience, call.principal, call.method",
        "digest(audience, None, call.method",
    ),
    "a token never expires": (
        "core/ledger/ledger.py",
        "expires=milliseconds(self.clock() + self.ttl)",
        "expires=milliseconds(self.clock() + 1000 * self.ttl)",
    ),
    "any dead leg is taken over": (
        "core/ledger/moves.py",
        "return may_rerun or (record.resumes and checkpoint.repeatable)",
        "return True",
    ),
    "a rolled-back record is trusted": ("core/ledger/records.py", "entry.age, entry.doubtful)", "entry.age, False)"),
    "a step runs without its checkpoint": ("flow/steps.py", "await self._leg.claim.checkpoint(self._progress)", "pass"),
    "a decline frees a key whose step has run": (
        "flow/journal.py",
        "Effect.STARTED if self.crashed or self.steps() else Effect.NONE",
        "Effect.NONE",
    ),
    "an invalid answer reaches the handler": (
        "core/leg.py",
        "    if not asking.reasons:\n",
        "    asking = replace(asking, kept=leg.start.answers or {}, reasons={})\n    if not asking.reasons:\n",
    ),
    "a yes holds for any previous call": ("gate/questions.py", "return previous.version == yes.saw", "return True"),
    "a yes of the approver is not spent": (
        "approvals/extension.py",
        'state="running", changed',
        'state="approved", changed',
    ),
    "a denial counts as an approval": ("approvals/extension.py", 'state == "approved" and', 'state != "pending" and'),
    "an approval is good for any user": (
        "approvals/needs.py",
        "bound_to, call)).hex()",
        "bound_to, call)).hex()[-64:]",
    ),
    "a task is anyone's": ("tasks/requests.py", "as_sent_now) == task.state.principal", "as_sent_now) is not False"),
    "`free` forgets finished steps": ("core/ledger/operator.py", "and not force:", "and False:"),
    "a dead leg is not listed": ("core/ledger/operator.py", '_STUCK = ("dead", ', "_STUCK = ("),
    **_OF_FAILURES,
}
"""Each has a file, a text in it, and what to put in its place."""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m simulation.breaks")
    parser.add_argument("names", nargs="*", metavar="NAME", help="of the breaks to try (default: all)")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), metavar="N")
    options = parser.parse_args()
    names = options.names or list(BREAKS)
    missed = [name for name in names if not _is_caught(name, options.jobs)]
    print(f"{len(names) - len(missed)} of {len(names)} breaks were caught.")
    sys.exit(bool(missed))


def _is_caught(name: str, jobs: int) -> bool:
    file, right, wrong = BREAKS[name]
    plans = [["--seed", "0", "--count", "3000"], ["--pairs"]]
    if name in _OF_FAILURES:  # The pairs begin with flows that fail.
        plans.reverse()
    with tempfile.TemporaryDirectory() as folder:
        path = shutil.copytree(SOURCE, Path(folder, "mrtr_state")) / file
        path.write_text(path.read_text().replace(right, wrong))
        for plan in plans:
            command = [sys.executable, "-m", "simulation", "--first", "--show", "1", "--jobs", str(jobs), *plan]
            output = subprocess.run(command, env=os.environ | {"PYTHONPATH": folder}, capture_output=True, text=True)
            if "FAILED" in output.stdout:
                print(f"{name}: {output.stdout.partition('FAILED')[2].splitlines()[1]}", flush=True)
                return True
            if output.returncode:
                sys.exit(f"{name}: the simulation crashed.\n{output.stderr}")
    print(f"{name}: MISSED", flush=True)
    return False


if __name__ == "__main__":
    main()
