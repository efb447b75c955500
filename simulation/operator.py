"""Whoever is on call. They use the real command, and do what `docs/crashes.md` says."""

import contextlib
import io
import json
import threading
from unittest.mock import patch

from mrtr_state import Guard, cli

from .client import record_named_in
from .facts import Json, Request
from .judge import Judge
from .world import World


class Operator:
    def __init__(self, world: World) -> None:
        self._world, self._judge = world, Judge(world.settings, world.facts)

    def stuck(self) -> dict[str, Json]:
        lines = self._run("list", "--stuck", "--json").splitlines()
        return {record["record"]: record for record in map(json.loads, lines)}

    async def make_a_round(self) -> None:
        """Deal with each stuck record whose call can be told."""
        if self.stuck():
            await self.stop_the_workers()
        for id, record in self.stuck().items():
            if request := self._call_of(id, record):
                self.deal_with(record, request)

    async def stop_the_workers(self) -> None:
        """One that is only paused could still finish its step. So could the server behind it."""
        self._world.trouble("the operator restarts the workers")
        self._world.restart_workers()
        await self._world.wait(self._world.lease * 1.1 + 2 * self._world.duration)

    def deal_with(self, record: Json, request: Request) -> bool:
        """Whether the call should now be sent again. Otherwise the operator has finished it by hand."""
        if record["phase"] in ("resumable", "settled"):
            return True
        ran = {effect.step for effect in self._judge.effects_of(request)}
        ways = [self._settle, self._free] if self._world.settings.operator == "settles" else [self._free, self._settle]
        return any(way(record, ran) for way in ways)

    def _settle(self, record: Json, ran: set[str]) -> bool:
        steps = record["steps"]
        unfinished = [step for step in self._world.settings.steps if steps.get(step) != "finished"]
        step = unfinished[0] if unfinished else "the end"
        ruling = ["--ran", "null"] if step in ran and step in steps else ["--not-run"]
        return self._try("settle", record["record"], step, *ruling, "--rerun-handler")

    def _free(self, record: Json, ran: set[str]) -> bool:
        """They look up the step in doubt. For those before it they rely on `free`, which is to refuse."""
        has_steps = self._world.settings.handler == "interactive" and record["phase"] != "rolled back"
        in_doubt = {step for step, state in record["steps"].items() if state != "finished"} if has_steps else ran
        return not (in_doubt & ran) and self._try("free", record["record"])

    def _call_of(self, id: str, record: Json) -> Request | None:
        requests = self._world.facts.requests
        named = [each for each in requests if each.reply and record_named_in(each.reply) == id]
        own = [each for each in requests if each.order.user == record["principal"]]
        has_one_flow = len({self._judge.flow(each) for each in own}) == 1
        return next(iter(named or (own if has_one_flow else [])), None)

    def _try(self, *words: str) -> bool:
        try:
            said, done = self._run(*words), True
        except SystemExit as refusal:
            said, done = str(refusal), False
        self._world.tell(f"the operator: {words[0]} {words[1][:8]} {' '.join(words[2:])}: {said.strip()}")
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

        with patch.object(Guard, "from_env", lambda **_: guard), contextlib.redirect_stdout(output):
            thread = threading.Thread(target=run)
            thread.start()
            thread.join()
        for failure in failures:
            raise failure
        return output.getvalue()
