\as_installed 61-view-masks.sql
