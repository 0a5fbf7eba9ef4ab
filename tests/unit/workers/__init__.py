"""Placement, the ledger and backends."""
