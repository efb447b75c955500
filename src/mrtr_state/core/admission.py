"""The first stage of a request: who is calling, with which token or key, and whether they may.

Nothing here writes to the store, so a forged, foreign or unauthorized request never spends a token.
"""

import contextlib

from .callbacks import awaited
from .config import Config
from .idempotency import as_bound, clean_key, flow_id, has_credentials, record_info
from .ledger.moves import Attempt
from .legacy import LegacyAsker
from .policy import Policy, is_placeholder, key_argument, key_name, relies_on_keys
from .protocol import KEY_ARGUMENT, Call, InvalidState, NotRun, Refused, hint, replace
from .questions import answers_digest
from .request import Request
from .telemetry import log, method_label
from .tokens import Binding, Token, bind, milliseconds
from .transport import Transport

_NO_POLICY_YET = Policy()


async def identify(config: Config, sent: Call, transport: Transport, asker: LegacyAsker | None = None) -> Request:
    """The request with its principal and its policy. Answers that come without a token are dropped here."""
    token = sent.token
    answers = None if token is None else sent.answers
    digest = b"" if token is None else answers_digest(answers)
    call = replace(sent, token=None, answers=None, state=None)
    if (principal := await principal_of(config, call)) is not call.principal:
        call = replace(call, principal=principal)
    request = await request_for(config, transport, call)
    request.token, request.answers, request.answers_digest, request.asker = token, answers, digest, asker
    return request


async def principal_of(config: Config, call: Call) -> str | None:
    principal = await awaited(config.principal(call)) if config.principal else call.principal
    if not (principal is None or isinstance(principal, str)):
        raise TypeError(f"A principal must be a string or None, not {type(principal).__name__}.")
    return principal


async def request_for(config: Config, transport: Transport, call: Call) -> Request:
    """With its policy. A user's function may read `Call.destructive`, so the tool is looked up before any gets it."""
    request = Request(config, transport, call, _NO_POLICY_YET)
    if config.authorize or config.audit or callable(config.policy):
        await with_tool_if_known(request)
    policy = request.policy = config.policy_for(request.call)
    if policy.label or policy.idempotency_key not in (None, key_argument):
        await with_tool_if_known(request)
    return request


async def admit(request: Request) -> None:
    """Verify and authorize the request, and find what it must claim. Raises `InvalidState` or `Refused`."""
    if request.token is not None:
        return await _admit_token(request)
    await _authorize_by_rule(request)
    if request.single_use_ledger and (key := await _idempotency_key(request)):
        return await _admit_key(request, key)
    with contextlib.suppress(Refused):  # Now, because the handler can change its arguments.
        request.binding = _bind(request)


async def _admit_token(request: Request) -> None:
    config = request.config
    binding = request.binding = _bind(request)
    token = config.issuer.read(request.token, binding)
    if isinstance(token, Token) and token.is_reusable:
        return await _admit_reusable_token(request, token)
    if config.ledger is None:
        raise InvalidState("single-use, and this worker has no store")
    token, known = await config.ledger.resolve(token, binding)
    await authorize(request)
    request.attempt = Attempt(
        token.flow,
        binding,
        token.retain,
        request.policy.rerun_after_crash,
        token,
        request.answers,
        request.answers_digest,
        known,
        about=record_info(request.call, request.policy),
        resumes=request.transport.resumes,
    )


async def _admit_reusable_token(request: Request, token: Token) -> None:
    if request.single_use_ledger:
        raise InvalidState("reusable, where the policy is single use")
    if token.has_expired(milliseconds(request.config.clock())):
        raise InvalidState("expired")
    await authorize(request)
    request.reusable = token.continuation


async def _admit_key(request: Request, key: str) -> None:
    call, policy = request.call, request.policy
    binding = request.binding = _bind(request)
    await request.transport.authorize(call)
    request.attempt = Attempt(
        flow_id(request.config.audience + request.config.key_scope, call, key),
        binding,
        policy.retain,
        policy.rerun_after_crash,
        limited=True,
        about=record_info(call, policy),
        resumes=request.transport.resumes,
    )


async def authorize(request: Request) -> None:
    """By the guard's rule, and by the framework's."""
    await _authorize_by_rule(request)
    await request.transport.authorize(request.call)


async def _authorize_by_rule(request: Request) -> None:
    allows = request.config.authorize
    if allows and not await awaited(allows(request.call)):
        raise Refused("forbidden")


async def with_tool(request: Request) -> Call:
    """The request's call, from now on with its tool's definition if there is one."""
    call = request.call
    if call.method != "tools/call":
        return call
    try:
        tool = call.tool or await request.transport.tool(call)
    except Exception as error:
        if request.needs_tool or isinstance(error, NotRun):
            raise
        log.error("Looking a tool up failed with %s, so it counts as destructive.", type(error).__name__)
        return call
    if tool:
        request.config.learn(call.name)
    if tool and tool is not call.tool:
        request.call = replace(call, tool=tool)
    return request.call


async def with_tool_if_known(request: Request) -> None:
    """For a call that can do without its tool's definition, and then counts as destructive."""
    with contextlib.suppress(Exception):
        await with_tool(request)


def log_invalid_token(config: Config, call: Call, invalid: InvalidState) -> None:
    """The cause goes to the log alone, so that a stranger learns nothing from the reply."""
    log.warning("Refused a requestState for %s %s: %s.", method_label(call.method), config.label(call), invalid.cause)


def owner_is_known(request: Request) -> bool:
    """Models pick keys like "1". Under a principal that users share, one would get another's reply."""
    if request.config.principal or request.transport.identity == "chosen":
        return True
    is_unverified = request.call.principal is None and has_credentials(request.call)
    return request.transport.identity == "verified" and not is_unverified


def _bind(request: Request) -> Binding:
    return bind(request.config.bound_to, as_bound(request.call, request.policy))


async def _idempotency_key(request: Request) -> str | None:
    policy = request.policy
    found = await awaited(policy.idempotency_key(request.call)) if policy.idempotency_key else None
    if found is not None:
        is_read_only = hint(await with_tool(request), "readOnlyHint") is True
        if is_read_only and not relies_on_keys(policy):
            return None
    key = None if is_placeholder(found) else clean_key(found)
    if key is None and policy.require_key:
        by_argument = policy.idempotency_key is key_argument
        raise Refused("key_required", "Pass it as the argument idempotency_key." if by_argument else "")
    if key is None or owner_is_known(request):
        return key
    # Under another spelling than ours it may be the tool's own, and nobody has asked the guard to honour it.
    if not relies_on_keys(policy) and key_name(request.call.arguments) != KEY_ARGUMENT:
        log.warning("A call's idempotency key is ignored: it has no verified subject. Set Guard(principal=...).")
        return None
    log.error("A call has an idempotency key and credentials, but no verified subject. Set Guard(principal=...).")
    raise Refused("forbidden", "The server cannot tell whose idempotency key this is until it sets `principal`.")
