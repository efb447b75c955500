"""Whoever is on call. They use the real command, and do what `docs/crashes.md` says."""

import contextlib
import io
import json
import os
import threading
from datetime import datetime
from unittest.mock import patch

from mrtr_state import Guard, cli

from .client import record_named_in
from .facts import Json, Request, Ruling
from .judge import Broken, Judge
from .world import World


class Operator:
    def __init__(self, world: World) -> None:
        self._world, self._judge = world, Judge(world.settings, world.facts)

    def stuck(self) -> dict[str, Json]:
        lines = self._run("list", "--stuck", "--json").splitlines()
        return {record["record"]: record for record in map(json.loads, lines)}

    def stuck_calls(self) -> list[Request]:
        return [request for record in self.stuck().values() if (request := self.call_of(record))]

    def call_of(self, record: Json) -> Request | None:
        """By its label, which is the number of a request, or by a reply that names it."""
        requests = self._world.facts.requests
        if record["label"]:
            return requests[int(record["label"])]
        return next((each for each in requests if each.reply and record_named_in(each.reply) == record["record"]), None)

    async def make_a_round(self) -> None:
        """Deal with each stuck record whose call can be told."""
        if self.stuck():
            await self.stop_the_workers()
        for record in self.stuck().values():
            if request := self.call_of(record):
                self.deal_with(record, request)

    async def stop_the_workers(self) -> None:
        """One that is only paused could still finish its step. So could the server behind it."""
        self._world.trouble("the operator restarts the workers")
        self._world.restart_workers()
        await self._world.wait(self._world.lease * 1.1 + 2 * self._world.duration)

    def deal_with(self, record: Json, request: Request, *, earlier_visits: int = 0) -> bool:
        """Whether the call should now be sent again. Otherwise the operator has finished it by hand."""
        settings = self._world.settings
        if record["phase"] in ("resumable", "settled") and not earlier_visits:
            return True
        ways = {"settles": [self._settle, self._free], "frees": [self._free, self._settle], "resolves": []}
        fails_at_its_top = settings.checks and earlier_visits > 1
        if not fails_at_its_top and any(way(record, request) for way in ways[settings.operator]):
            return True
        self._resolve(record, request)
        return False

    def _settle(self, record: Json, request: Request) -> bool:
        steps = record["steps"]
        in_doubt = [step for step, state in steps.items() if state != "finished"]
        to_come = [step for step in self._world.settings.steps if step not in steps]
        step = [*in_doubt, *to_come, "the end"][0]
        ruling = ["--ran", "null"] if in_doubt and step in self._look_up(record, request) else ["--not-run"]
        return self._try("settle", record, request, step, *ruling, "--rerun-handler")

    def _free(self, record: Json, request: Request) -> bool:
        """They look up the step in doubt. For those before it they rely on `free`, which is to refuse."""
        ran = self._look_up(record, request)
        has_steps = self._world.settings.handler == "interactive" and record["phase"] != "rolled back"
        in_doubt = {step for step, state in record["steps"].items() if state != "finished"} if has_steps else ran
        return not (in_doubt & ran) and self._try("free", record, request)

    def _resolve(self, record: Json, request: Request) -> None:
        if record["phase"] == "unreadable":
            return
        if not self._try("resolve", record, request, "--note", "By hand.") and record["record"] in self.stuck():
            raise Broken("No dead end", f"The record of #{request.number} is stuck, and `resolve` refuses it.")

    def _look_up(self, record: Json, request: Request) -> set[str]:
        """The steps that have had their effect. A stuck record can be older than `retain`."""
        flow, effects = self._judge.flow, self._judge.effects_of(request)
        if record["began"]:
            began = datetime.fromisoformat(record["began"]).timestamp()
            effects += [each for each in self._world.facts.effects if each.at >= began]
        return {each.step for each in effects if flow(each.run.request) == flow(request)}

    def _try(self, command: str, record: Json, request: Request, *words: str) -> bool:
        try:
            said, done = self._run(command, record["record"], *words), True
        except SystemExit as refusal:
            said, done = str(refusal), False
        self._world.tell(f"the operator: {command} {record['record'][:8]} {' '.join(words)}: {said.strip()}")
        if done:
            step = words[0] if command == "settle" else None
            self._world.facts.rulings.append(Ruling(request, command, step, self._world.now()))
        return done

    def _run(self, *words: str) -> str:
        """In a thread, since the command has an event loop of its own. The world stands still meanwhile."""
        guard = Guard(keys=self._world.keys, store=self._world.store, clock=self._world.now)
        output, failures = io.StringIO(), []

        def run() -> None:
            try:
                cli.main(words)
            except BaseException as failure:
                failures.append(failure)

        with (
            patch.dict(os.environ, MRTR_STATE_STORE="memory://"),  # Without one, it would look in ~/.mrtr-state.
            patch.object(Guard, "from_env", lambda **_: guard),
            contextlib.redirect_stdout(output),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            thread = threading.Thread(target=run)
            thread.start()
            thread.join()
        for failure in failures:
            raise failure
        return output.getvalue()
