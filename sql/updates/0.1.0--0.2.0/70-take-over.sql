\as_installed weir.take_over
REVOKE ALL ON FUNCTION weir.take_over FROM PUBLIC;
GRANT EXECUTE ON FUNCTION weir.take_over TO weir_steward;
