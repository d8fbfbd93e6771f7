"""The fields of rules and requests, apart from `policy` so that `sbx --help` does not load the engine."""

from sbx.policy.decision import REQUEST_FLAGS, RequestSpec
from sbx.policy.rules import RULE_FIELDS, RuleSpec

__all__ = ["REQUEST_FLAGS", "RULE_FIELDS", "RequestSpec", "RuleSpec"]
