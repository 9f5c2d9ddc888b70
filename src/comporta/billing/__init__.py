"""Bills, worked out from facts. docs/billing.md explains the model.

The facts are each day's use and terms (`days`), and the credits, voids and resets (`ledger`).
`bill.work_out` turns them into bills and balances. All else here reads facts for it, or keeps them.
"""
