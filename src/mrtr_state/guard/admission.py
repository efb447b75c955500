"""The first stage of a leg: who is calling, with which token or key, and whether they may.

Nothing here writes to the store, so a forged, foreign or unauthorized request never spends a token.
"""

import contextlib
from dataclasses import dataclass, replace
from typing import Any

from ..callbacks import awaited
from ..ledger.moves import Attempt
from ..policy import Policy, key_argument, key_name, relies_on_keys
from ..protocol import KEY_ARGUMENT, Call, InvalidState, Refused
from ..telemetry import log
from ..tokens import Binding, Continuation, Token, bind, milliseconds
from . import keys
from .config import Site
from .host import Host
from .questions import answers_digest


@dataclass(frozen=True, slots=True, repr=False)
class Admitted:
    call: Call
    """Without its token and answers."""
    policy: Policy
    binding: Binding | None
    """`None` if the arguments are past a limit, which counts only once the handler asks."""
    single_use: bool
    attempt: Attempt | None = None
    """What to claim. A reusable token has nothing, nor has a first leg without a key."""
    reusable: Continuation | None = None
    answers: Any = None


async def admit(site: Site, sent: Call, host: Host) -> Admitted:
    if sent.token is not None:
        return await _with_token(site, sent, host)
    call, policy = await identify(site, sent)
    await _authorize(site, call)
    single_use = policy.single_use and site.config.ledger is not None
    if single_use:
        call, key = await _key(site, call, policy, host)
        if key:
            flow, binding = keys.flow_id(site.audience, call, key), _bind(site, call, policy)
            await host.admit(call)
            attempt = Attempt(flow, binding, policy.retain, policy.rerun_after_crash, limited=True)
            return Admitted(call, policy, binding, True, attempt)
    with contextlib.suppress(Refused):  # Now, because the handler can change its arguments.
        return Admitted(call, policy, _bind(site, call, policy), single_use)
    return Admitted(call, policy, None, single_use)


async def _with_token(site: Site, sent: Call, host: Host) -> Admitted:
    answered = answers_digest(sent.answers)
    call, policy = await identify(site, sent)
    binding, ledger = _bind(site, call, policy), site.config.ledger
    token = site.config.issuer.read(sent.token, binding)
    if isinstance(token, Token) and not token.flow:
        if policy.single_use and ledger:
            raise InvalidState("reusable, where the policy is single use")
        if milliseconds(site.config.clock()) >= token.expires:
            raise InvalidState("expired")
        await authorize(site, call, host)
        return Admitted(call, policy, binding, False, None, token.continuation, sent.answers)
    if ledger is None:
        raise InvalidState("single-use, and this worker has no store")
    token, known = await ledger.resolve(token, binding)
    await authorize(site, call, host)
    attempt = Attempt(token.flow, binding, token.retain, policy.rerun_after_crash, token, sent.answers, answered, known)
    return Admitted(call, policy, binding, True, attempt)


async def identify(site: Site, call: Call) -> tuple[Call, Policy]:
    """The call as callbacks see it, and its policy."""
    if not (call.token is None and call.answers is None and call.state is None):
        call = replace(call, token=None, answers=None, state=None)
    if site.config.principal:
        call = replace(call, principal=await awaited(site.config.principal(call)))
    if not (call.principal is None or isinstance(call.principal, str)):
        raise TypeError(f"A principal must be a string or None, not {type(call.principal).__name__}.")
    return call, site.config.policy_for(call)


async def authorize(site: Site, call: Call, host: Host) -> None:
    """By the guard's rule, and by the framework's."""
    await _authorize(site, call)
    await host.admit(call)


async def with_tool(site: Site, call: Call, host: Host) -> Call:
    if call.method != "tools/call" or not (tool := call.tool or await host.tool(call)):
        return call
    site.learn(call.name)
    return call if tool is call.tool else replace(call, tool=tool)


async def _authorize(site: Site, call: Call) -> None:
    if site.config.authorize and not await awaited(site.config.authorize(call)):
        raise Refused("forbidden")


def _bind(site: Site, call: Call, policy: Policy) -> Binding:
    return bind(site.bound_to, keys.as_bound(call, policy))


async def _key(site: Site, call: Call, policy: Policy, host: Host) -> tuple[Call, str | None]:
    found = await awaited(policy.idempotency_key(call)) if policy.idempotency_key else None
    if found is not None:
        call = await with_tool(site, call, host)
        if ((call.tool or {}).get("annotations") or {}).get("readOnlyHint") is True and not relies_on_keys(policy):
            return call, None
    key = None if isinstance(found, str) and keys.is_placeholder(found) else keys.clean_key(found)
    if key is None and policy.require_key:
        by_argument = policy.idempotency_key is key_argument
        raise Refused("key_required", "Pass it as the argument idempotency_key." if by_argument else "")
    if not key or site.config.principal or keys.owner_is_known(call, host):
        return call, key
    if not relies_on_keys(policy) and key_name(call.arguments) != KEY_ARGUMENT:  # The tool may honour it by itself.
        log.warning("A call's idempotency key is ignored: it has no verified subject. Set Guard(principal=...).")
        return call, None
    log.error("A call has an idempotency key and credentials, but no verified subject. Set Guard(principal=...).")
    raise Refused("forbidden", "The server cannot tell whose idempotency key this is until it sets `principal`.")
