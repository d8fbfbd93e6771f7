"""The fields of a rule. They are apart from `policy`, so that `sbx --help` does not load the engine."""

from sbx.policy.rules import RULE_FIELDS, RuleSpec

__all__ = ["RULE_FIELDS", "RuleSpec"]
