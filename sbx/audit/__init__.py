"""The hash-chained record of what a sandbox did."""
