"""The shipper's guard, in process and for `--guard`."""

import os

from mrtr_state import Guard, InvalidAnswer, Policy
from tests.manager import page


def no_sevens(call, answers):
    if answers["count"].get("content", {}).get("count") == 7:
        raise InvalidAnswer("Seven is unlucky.")


def allowed(call):
    return not os.path.exists(f"{os.environ['TELLER_EFFECTS']}.{call.arguments.get('tag')}")


def approvals():
    return page() if os.environ.get("SHIPPER_APPROVALS") else None


approve = bool(os.environ.get("SHIPPER_APPROVALS"))
policy = Policy(
    check=no_sevens, confirm=lambda call: call.arguments.get("tag", "").startswith("confirm"), approve=approve
)
guard = Guard.from_env(
    audience="teller",
    principal=lambda call: call.headers.get("x-user"),
    authorize=allowed,
    policy=policy,
    approvals=approvals(),
    lease=1,
)
