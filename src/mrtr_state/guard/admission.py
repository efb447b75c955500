"""The first stage of a leg: who is calling, with which token or key, and whether they may.

Nothing here writes to the store, so a forged, foreign or unauthorized request never spends a token.
"""

import contextlib
from typing import Any

from ..callbacks import awaited
from ..gate import codes, gate
from ..ledger.moves import Attempt
from ..policy import Policy, is_gated, is_placeholder, key_argument, key_name, relies_on_keys
from ..protocol import KEY_ARGUMENT, Call, InvalidState, NotRun, Refused, Value, hint, is_modern, replace
from ..protocol.capabilities import missing_capabilities
from ..telemetry import log
from ..tokens import Binding, Continuation, Token, bind, milliseconds
from . import keys
from .config import Site
from .host import Host
from .questions import answers_digest


class WrongCode(InvalidState):
    """A model passed it, so it gets a tool's error that a model can read."""


class Admitted(Value, frozen=True):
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
    by_code: bool = False
    """Whether a confirmation code stands for the token and its answer."""


async def admit(site: Site, sent: Call, host: Host) -> Admitted:
    answered = b"" if sent.token is None else answers_digest(sent.answers)
    call, policy = await identify(site, sent)
    gated, code = call.method == "tools/call" and is_gated(policy), None
    if gated and codes.ARGUMENT in call.arguments:
        call, code = _without_code(await with_tool(site, call, host, policy), host)
    if sent.token is not None:
        return await _with_token(site, call, policy, host, sent.token, sent.answers, answered)
    if code is not None and (admitted := await _with_code(site, call, policy, host, code)):
        return admitted
    await _authorize(site, call)
    single_use = policy.single_use and site.config.ledger is not None
    if single_use:
        call, key = await _key(site, call, policy, host)
        if key:
            flow, binding = keys.flow_id(site.audience, call, key), _bind(site, call, policy)
            await host.admit(call)
            attempt = Attempt(
                flow,
                binding,
                policy.retain,
                policy.rerun_after_crash,
                limited=True,
                about=keys.about(call),
                resumes=host.resumes,
            )
            return Admitted(call, policy, binding, True, attempt)
    if gated:  # Its question, or an earlier reply, would not pass the framework's authorization.
        await host.admit(call)
    with contextlib.suppress(Refused):  # Now, because the handler can change its arguments.
        return Admitted(call, policy, _bind(site, call, policy), single_use)
    return Admitted(call, policy, None, single_use)


async def _with_token(
    site: Site, call: Call, policy: Policy, host: Host, text: object, answers: Any, answered: bytes
) -> Admitted:
    binding, ledger = _bind(site, call, policy), site.config.ledger
    token = site.config.issuer.read(text, binding)
    if isinstance(token, Token) and not token.flow:
        if policy.single_use and ledger:
            raise InvalidState("reusable, where the policy is single use")
        if milliseconds(site.config.clock()) >= token.expires:
            raise InvalidState("expired")
        await authorize(site, call, host)
        return Admitted(call, policy, binding, False, None, token.continuation, answers)
    if ledger is None:
        raise InvalidState("single-use, and this worker has no store")
    token, known = await ledger.resolve(token, binding)
    await authorize(site, call, host)
    attempt = Attempt(
        token.flow,
        binding,
        token.retain,
        policy.rerun_after_crash,
        token,
        answers,
        answered,
        known,
        about=keys.about(call),
        resumes=host.resumes,
    )
    return Admitted(call, policy, binding, True, attempt)


def _without_code(call: Call, host: Host) -> tuple[Call, object]:
    if codes.has_own(call.tool) or (call.tool is None and can_be_asked(call, host)):  # It may be the tool's own.
        return call, None
    code = call.arguments[codes.ARGUMENT]
    if isinstance(code, str):
        code = None if is_placeholder(code) else code.strip()
    return keys.without(call, [codes.ARGUMENT]), code


async def _with_code(site: Site, call: Call, policy: Policy, host: Host, code: object) -> Admitted | None:
    """`None` for a client that is asked instead. An older one may have got a code by refusing to be asked."""
    askable = can_be_asked(call, host)
    if askable and is_modern(call):
        return None
    try:
        admitted = await _with_token(site, call, policy, host, code, {gate.KEY: gate.YES}, codes.ANSWERED)
    except InvalidState as invalid:
        if askable:
            return None
        raise WrongCode(invalid.cause) from None
    return replace(admitted, by_code=True)


def can_be_asked(call: Call, host: Host) -> bool:
    return (is_modern(call) or host.send is not None) and not missing_capabilities(gate.requests(), call.capabilities)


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


async def with_tool(site: Site, call: Call, host: Host, policy: Policy) -> Call:
    try:
        tool = call.method == "tools/call" and (call.tool or await host.tool(call))
    except Exception as error:
        if isinstance(error, NotRun) or not is_gated(policy):
            raise
        log.error("Looking a tool up failed with %s, so it counts as destructive.", type(error).__name__)
        return call
    if not tool:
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
        call = await with_tool(site, call, host, policy)
        if hint(call, "readOnlyHint") is True and not relies_on_keys(policy):
            return call, None
    key = None if is_placeholder(found) else keys.clean_key(found)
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
