-- Nothing is known of what earlier scans saw, so each column is scanned at its next read.
\as_installed 41-unseen.sql
