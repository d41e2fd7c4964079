"""ClickHouse's HTTP interface over release 26's embedded engine, which cannot listen by itself."""
