"""A person's yes, given on a page of ours. It needs nothing from the client, and the model cannot give it."""

from .approvals import ApprovalRequest, Approvals

__all__ = ["ApprovalRequest", "Approvals"]
