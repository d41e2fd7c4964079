
ALTER TABLE weir.tables ADD kept_by text, ADD source_history text, ADD status_unless_denied weir.review_status, ADD reading jsonb;
ALTER TABLE weir.classification ADD bound_at timestamptz;
ALTER TABLE weir.row_policies ADD lacks text;

\as_installed 31-source-decisions.sql
