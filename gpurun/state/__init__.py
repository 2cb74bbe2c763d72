"""A snapshot of the ledger, the policy and the processes, with accounting and explanations."""
