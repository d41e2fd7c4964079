
\as_installed weir.require_enforced 36-binding.sql 37-keeping.sql 38-finding-sources.sql
REVOKE ALL ON FUNCTION weir.require_enforced FROM PUBLIC;
\as_installed weir.begin_change weir.apply weir.set_status weir.before_class_change weir.before_reclassifying weir.after_reclassifying
\as_installed weir.follow_rename weir.after_drop weir.merge_scan weir.scan weir.list_place weir.classify weir.approve
\as_installed weir.approve_schema weir.deny weir.added_columns weir.review_queue weir.store_row_policy weir.drop_row_policy weir.policies
\as_installed weir.catalogue weir.catalogue_columns
DROP FUNCTION weir.with_known_classes;
