"""The shipper's guard for `wrap`. A pipe has no headers, so the caller is named in `_meta`."""

import os

from mrtr_state import Guard
from tests.servers.shipping_rules import allowed, approvals, policy

USER = os.environ["SHIPPER_USER_IN_META"]
guard = Guard.from_env(
    audience="teller",
    principal=lambda call: call.meta.get(USER),
    authorize=allowed,
    policy=policy,
    approvals=approvals(),
)
