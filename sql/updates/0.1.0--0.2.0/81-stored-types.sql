\as_installed weir.place_named

DROP EVENT TRIGGER weir_source_before_alter;
CREATE EVENT TRIGGER weir_source_before_alter ON ddl_command_start
  WHEN TAG IN ('ALTER FOREIGN TABLE', 'ALTER TABLE', 'ALTER TYPE') EXECUTE FUNCTION weir.before_alter();
ALTER EVENT TRIGGER weir_source_before_alter ENABLE ALWAYS;
