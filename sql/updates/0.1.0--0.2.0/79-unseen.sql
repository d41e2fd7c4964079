\as_installed weir.merge_scan weir.approve weir.review_queue weir.generated_columns weir.follow_inputs
\as_installed weir.begin_build weir.build_model
