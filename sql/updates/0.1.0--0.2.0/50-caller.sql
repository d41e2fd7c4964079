\as_installed 11-caller.sql
\as_installed weir.annotate weir.create_dashboard weir.drop_dashboard weir.grant_dashboard weir.revoke_dashboard
\as_installed weir.store_query weir.drop_query weir.create_views weir.require_reader weir.request_review
