\as_installed 89-stored-masks.sql 89-unrecorded-masks.sql weir.serve_model_request weir.plan_run weir.build_model
SELECT weir.record_old_masks();
