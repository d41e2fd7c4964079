\as_installed weir.take_over
REVOKE ALL ON FUNCTION weir.take_over FROM PUBLIC;
GRANT EXECUTE ON FUNCTION weir.take_over TO weir_steward;
COMMENT ON FUNCTION weir.take_over IS 'Lets a restored or copied database change the Iceberg tables of its original';
