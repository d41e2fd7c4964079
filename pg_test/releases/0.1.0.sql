\echo Use "CREATE EXTENSION weir" to load this file. \quit

DO $$
BEGIN
  IF pg_catalog.getdatabaseencoding() <> 'UTF8' THEN
    RAISE feature_not_supported USING
      MESSAGE = 'Weir needs a database whose encoding is UTF8',
      DETAIL = pg_catalog.format('This database uses %s.', pg_catalog.getdatabaseencoding());
  END IF;
END
$$;

GRANT USAGE ON SCHEMA weir TO PUBLIC;

-- Each update script starts with a call of this.
CREATE FUNCTION weir.require_library(version text) RETURNS void
  LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'require_library_wrapper';
REVOKE ALL ON FUNCTION weir.require_library FROM PUBLIC;

CREATE FUNCTION weir.handler() RETURNS fdw_handler
  LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'handler_wrapper';

-- The two wrappers, and what they need before any server exists.

DO $$
BEGIN
    -- The owner of a schema can replace the objects in it, and Weir reads these as a superuser.
    IF NOT (SELECT r.rolsuper FROM pg_catalog.pg_namespace n JOIN pg_catalog.pg_roles r ON r.oid = n.nspowner
            WHERE n.nspname = 'weir') THEN
        RAISE insufficient_privilege USING
            MESSAGE = 'schema "weir" is not owned by a superuser',
            HINT = 'Rename or drop that schema first.';
    END IF;
    -- Roles belong to the cluster, so another database may have made this one.
    IF pg_catalog.to_regrole('weir_steward') IS NULL THEN
        CREATE ROLE weir_steward;
    END IF;
END $$;

CREATE FUNCTION weir.validate_iceberg(options text[], catalog oid) RETURNS void
    LANGUAGE c STRICT SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'validate_iceberg_wrapper';
CREATE FUNCTION weir.validate_clickhouse(options text[], catalog oid) RETURNS void
    LANGUAGE c STRICT SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'validate_clickhouse_wrapper';
REVOKE ALL ON FUNCTION weir.validate_iceberg, weir.validate_clickhouse FROM PUBLIC;

CREATE FOREIGN DATA WRAPPER weir_iceberg HANDLER weir.handler VALIDATOR weir.validate_iceberg;
CREATE FOREIGN DATA WRAPPER weir_clickhouse HANDLER weir.handler VALIDATOR weir.validate_clickhouse;

CREATE FUNCTION weir.options()
    RETURNS TABLE (wrapper text, object text, option text, secret boolean, description text)
    LANGUAGE c IMMUTABLE SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'list_options_wrapper';
COMMENT ON FUNCTION weir.options IS 'Every option of servers, user mappings, foreign tables and columns';

-- The embedded catalog, in the layout of Iceberg's JDBC catalog (its schema version V1). A server's
-- name is its catalog_name.
CREATE TABLE weir.iceberg_tables (
    catalog_name text,
    table_namespace text,
    table_name text,
    metadata_location text,
    previous_metadata_location text,
    iceberg_type text,
    PRIMARY KEY (catalog_name, table_namespace, table_name)
);
CREATE TABLE weir.iceberg_namespace_properties (
    catalog_name text,
    namespace text,
    property_key text,
    property_value text,
    PRIMARY KEY (catalog_name, namespace, property_key)
);
SELECT pg_catalog.pg_extension_config_dump('weir.iceberg_tables', '');
SELECT pg_catalog.pg_extension_config_dump('weir.iceberg_namespace_properties', '');

-- A user mapping holds only references to its secrets, since pg_read_all_data can read pg_user_mapping.

-- A reference works only in the option, mapping and server that it was made for, and only while the
-- server's options are these. Names and regrole, unlike OIDs, survive a restore.
CREATE TABLE weir.secrets (
    reference text PRIMARY KEY,
    server text NOT NULL,
    role regrole NOT NULL,
    option text NOT NULL,
    value text NOT NULL,
    server_options text[]
);
-- With no policy, this stops the roles that privileges do not. Those can also read pg_statistic and TOAST
-- tables, so no value may reach either.
ALTER TABLE weir.secrets ENABLE ROW LEVEL SECURITY, ALTER value SET STATISTICS 0, ALTER value SET STORAGE PLAIN;
SELECT pg_catalog.pg_extension_config_dump('weir.secrets', '');

-- In any order, since pg_dump sorts a server's options.
CREATE FUNCTION weir.same_options(a text[], b text[]) RETURNS boolean
    LANGUAGE sql IMMUTABLE PARALLEL SAFE
    RETURN coalesce(a, '{}') @> coalesce(b, '{}') AND coalesce(a, '{}') <@ coalesce(b, '{}');
REVOKE ALL ON FUNCTION weir.same_options FROM PUBLIC;

CREATE FUNCTION weir.keep_secrets() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    clear record;
BEGIN
    -- One ALTER for each mapping, because that ALTER fires this trigger again.
    FOR clear IN
        WITH moved AS (
            INSERT INTO weir.secrets
            SELECT 'weir-secret:1:' || gen_random_uuid(), s.srvname, m.umuser, o.option_name, o.option_value,
                   s.srvoptions
            FROM pg_event_trigger_ddl_commands() c
            JOIN pg_user_mapping m ON (m.tableoid, m.oid) = (c.classid, c.objid)
            JOIN pg_foreign_server s ON s.oid = m.umserver
            JOIN pg_foreign_data_wrapper w ON w.oid = s.srvfdw
            CROSS JOIN pg_options_to_table(m.umoptions) o
            WHERE NOT starts_with(o.option_value, 'weir-secret:')
              AND EXISTS (SELECT FROM weir.options() known
                          WHERE known.wrapper = w.fdwname AND known.secret
                            AND o.option_name LIKE replace(known.option, '*', '%'))
            RETURNING *)
        SELECT server, role, string_agg(format('SET %I %L', option, reference), ', ') AS changes
        FROM moved GROUP BY server, role
    LOOP
        EXECUTE format('ALTER USER MAPPING FOR %s SERVER %I OPTIONS (%s)',
            CASE WHEN clear.role::oid = 0 THEN 'PUBLIC' ELSE clear.role::text END, clear.server, clear.changes);
    END LOOP;

    DELETE FROM weir.secrets k WHERE NOT EXISTS (
        SELECT FROM pg_user_mapping m JOIN pg_foreign_server s ON s.oid = m.umserver
        WHERE s.srvname = k.server AND m.umuser = k.role AND k.option || '=' || k.reference = ANY (m.umoptions));
END $$;

CREATE FUNCTION weir.follow_server() RETURNS event_trigger
    LANGUAGE c SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'follow_server_wrapper';
REVOKE ALL ON FUNCTION weir.keep_secrets, weir.follow_server FROM PUBLIC;

CREATE EVENT TRIGGER weir_keep_secrets ON ddl_command_end
    WHEN TAG IN ('CREATE USER MAPPING', 'ALTER USER MAPPING', 'DROP USER MAPPING', 'DROP SERVER', 'DROP OWNED')
    EXECUTE FUNCTION weir.keep_secrets();
CREATE EVENT TRIGGER weir_follow_server ON ddl_command_end
    WHEN TAG IN ('ALTER SERVER') EXECUTE FUNCTION weir.follow_server();
ALTER EVENT TRIGGER weir_keep_secrets ENABLE ALWAYS;
ALTER EVENT TRIGGER weir_follow_server ENABLE ALWAYS;

-- What users ask of a source. Each function checks its caller's privileges itself.

CREATE FUNCTION weir.check(server text) RETURNS TABLE (step text, ok boolean, detail text)
    LANGUAGE c STRICT SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'check_server_wrapper';
COMMENT ON FUNCTION weir.check IS 'Tries each step of a connection to a server, under your user mapping';

-- It has no search_path of its own, because an unqualified name goes in the caller's current schema.
-- It looks up no other name.
CREATE FUNCTION weir.attach(
    name text, server text, metadata_location text, relocate_from text = NULL, relocate_to text = NULL)
    RETURNS regclass LANGUAGE c AS 'MODULE_PATHNAME', 'attach_table_wrapper';
COMMENT ON FUNCTION weir.attach IS 'Makes a read-only foreign table from an Iceberg metadata file';

CREATE FUNCTION weir.refresh(target regclass) RETURNS TABLE (column_name text, change text, detail text)
    LANGUAGE c STRICT SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'refresh_table_wrapper';
COMMENT ON FUNCTION weir.refresh IS 'Alters a foreign table to match its source. New columns wait for review';

CREATE FUNCTION weir.snapshots(target regclass)
    RETURNS TABLE (snapshot_id bigint, parent_id bigint, sequence_number bigint, committed_at timestamptz,
                   operation text, is_current boolean, refs text[])
    LANGUAGE c STRICT SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'list_snapshots_wrapper';
COMMENT ON FUNCTION weir.snapshots IS 'The snapshots of an Iceberg table, oldest first';

CREATE FUNCTION weir.files(target regclass)
    RETURNS TABLE (content text, path text, format text, spec_id integer, partition jsonb, rows bigint,
                   bytes bigint, sequence_number bigint)
    LANGUAGE c STRICT SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'list_files_wrapper';
COMMENT ON FUNCTION weir.files IS 'The data and delete files of an Iceberg table';
REVOKE ALL ON FUNCTION weir.files FROM PUBLIC;
GRANT EXECUTE ON FUNCTION weir.files TO weir_steward;


-- What stewards decide. Every statement reads these tables afresh, through their primary keys.
--
-- Tables and roles are regclass and regrole, and columns are names, so a dump restores by name.
-- A restore fires INSERT triggers, which is why functions rather than triggers record insertions.

-- A dump leaves out the classes that equal these, so an upgrade may add a row but never change one.
CREATE TABLE weir.shipped_classes (class, mask, scopes_rows) AS VALUES
  ('none', 'none', false),
  ('email', 'redact', false),
  ('person_name', 'redact', false),
  ('phone', 'redact', false),
  ('ip_address', 'redact', false),
  ('postal_address', 'redact', false),
  ('location', 'redact', false),
  ('birth_date', 'redact', false),
  ('national_id', 'redact', false),
  ('payment_card', 'redact', false),
  ('bank_account', 'redact', false),
  ('secret', 'redact', false),
  ('sensitive_trait', 'redact', false),
  ('free_text', 'redact', false),
  ('user_id', 'hash', false),
  ('tenant', 'none', true),
  ('region', 'none', true);

CREATE TABLE weir.classes (
  class text PRIMARY KEY CONSTRAINT class_is_a_lower_case_word CHECK (class ~ '^[a-z][a-z0-9_]{0,62}$'),
  mask text NOT NULL CONSTRAINT mask_is_none_null_redact_partial_truncate_or_hash
    CHECK (mask IN ('none', 'null', 'redact', 'partial', 'truncate', 'hash')),
  scopes_rows boolean NOT NULL DEFAULT false,
  UNIQUE (class, mask, scopes_rows),
  CONSTRAINT class_none_hides_nothing CHECK (class <> 'none' OR (mask = 'none' AND NOT scopes_rows))
);
INSERT INTO weir.classes TABLE weir.shipped_classes;

CREATE DOMAIN weir.review_status AS text
  CONSTRAINT status_is_pending_approved_or_denied CHECK (VALUE IN ('pending', 'approved', 'denied'));

CREATE TABLE weir.tables (
  relation regclass PRIMARY KEY,
  status weir.review_status NOT NULL DEFAULT 'pending',
  -- The source's table as the last scan found it, and the columns that it had.
  identity text,
  seen text[] NOT NULL DEFAULT '{}',
  -- What the other tables should hold for this one. If they hold less, it is closed.
  classified integer NOT NULL DEFAULT 0,
  has_row_policies boolean NOT NULL DEFAULT false,
  -- What weir.govern generated for an ordinary table.
  masking_view regclass,
  generated_filter text,
  scanned_at timestamptz
);

CREATE FUNCTION weir.dotted(attname name, path text[]) RETURNS text
  LANGUAGE sql IMMUTABLE PARALLEL SAFE
  RETURN array_to_string(attname::text || path, '.');

CREATE TABLE weir.classification (
  relation regclass NOT NULL REFERENCES weir.tables ON DELETE CASCADE,
  column_name text GENERATED ALWAYS AS (weir.dotted(attname, path)) STORED,
  class text NOT NULL,
  status weir.review_status NOT NULL DEFAULT 'pending',
  confidence real,
  evidence text,
  -- A steward chose the class, so no scan changes it.
  explicit boolean NOT NULL DEFAULT false,
  mask text NOT NULL,
  scopes_rows boolean NOT NULL,
  attname name NOT NULL,
  -- The keys that lead to a nested field. Empty for the column itself.
  path text[] NOT NULL DEFAULT '{}',
  -- The source's column that the class is for. Reads follow it, and not the name.
  remote_name text,
  identity text,
  remote_type text,
  -- The column is at the source, and joins the table's definition once it is approved.
  queued boolean NOT NULL DEFAULT false,
  scanned_at timestamptz,
  PRIMARY KEY (relation, attname, path),
  -- Carries a change of class here, and fails a restore that lost such a change.
  FOREIGN KEY (class, mask, scopes_rows) REFERENCES weir.classes (class, mask, scopes_rows) ON UPDATE CASCADE,
  CONSTRAINT a_nested_field_cannot_scope_rows CHECK (path = '{}' OR NOT scopes_rows)
);

CREATE TABLE weir.row_grants (
  role regrole NOT NULL,
  class text NOT NULL REFERENCES weir.classes,
  all_rows boolean NOT NULL,
  value text NOT NULL CHECK (value = '' OR NOT all_rows),
  expires_at timestamptz,
  PRIMARY KEY (role, class, all_rows, value)
);

CREATE TABLE weir.pii_grants (
  role regrole NOT NULL,
  class text NOT NULL REFERENCES weir.classes,
  automatic boolean NOT NULL,
  expires_at timestamptz,
  reason text NOT NULL,
  PRIMARY KEY (role, class)
);

CREATE TABLE weir.row_policies (
  relation regclass NOT NULL REFERENCES weir.tables ON DELETE CASCADE,
  name text NOT NULL,
  role regrole NOT NULL,
  -- As Postgres prints it with pg_catalog alone on the search path.
  using_expr text NOT NULL,
  attnames name[] NOT NULL,
  PRIMARY KEY (relation, name)
);

CREATE TABLE weir.recognisers (
  name text PRIMARY KEY,
  class text NOT NULL REFERENCES weir.classes,
  column_pattern text,
  value_pattern text
);

CREATE TABLE weir.review_requests (
  relation regclass NOT NULL,
  requested_by text NOT NULL,
  reason text NOT NULL,
  requested_at timestamptz NOT NULL DEFAULT clock_timestamp(),
  PRIMARY KEY (relation, requested_by)
);

-- Holds names as text, since it outlives the tables and roles that it mentions.
CREATE TABLE weir.history (
  at timestamptz NOT NULL DEFAULT clock_timestamp(),
  role text NOT NULL,
  action text NOT NULL,
  relation text,
  column_name text,
  detail text
);
CREATE INDEX ON weir.history (relation, at);

-- Row security without a policy keeps these two from pg_read_all_data, which REVOKE does not.
-- The key is made on first use, so that a restore finds the table empty.
CREATE TABLE weir.hash_key (
  version integer PRIMARY KEY,
  key bytea NOT NULL
);
ALTER TABLE weir.hash_key ENABLE ROW LEVEL SECURITY, ALTER key SET STATISTICS 0;

CREATE TABLE weir.fingerprints (
  relation regclass NOT NULL REFERENCES weir.tables ON DELETE CASCADE,
  attname name NOT NULL,
  fingerprint text NOT NULL,
  PRIMARY KEY (relation, attname)
);
ALTER TABLE weir.fingerprints ENABLE ROW LEVEL SECURITY,
  ALTER fingerprint SET STATISTICS 0, ALTER fingerprint SET STORAGE MAIN;

SELECT pg_extension_config_dump('weir.classes', 'WHERE (class, mask, scopes_rows) NOT IN (TABLE weir.shipped_classes)');
SELECT pg_extension_config_dump('weir.recognisers', '');
SELECT pg_extension_config_dump('weir.history', '');
SELECT pg_extension_config_dump('weir.hash_key', '');
-- A role or table that is gone leaves a bare number, which could name another after a restore.
DO $$
DECLARE
  live_role text := 'role IN (SELECT oid FROM pg_catalog.pg_roles)';
  live_table text := 'relation IN (SELECT oid FROM pg_catalog.pg_class)';
BEGIN
  PERFORM pg_extension_config_dump('weir.tables', 'WHERE ' || live_table);
  PERFORM pg_extension_config_dump('weir.classification', 'WHERE ' || live_table);
  PERFORM pg_extension_config_dump('weir.review_requests', 'WHERE ' || live_table);
  PERFORM pg_extension_config_dump('weir.fingerprints', 'WHERE ' || live_table);
  PERFORM pg_extension_config_dump('weir.row_policies', 'WHERE ' || live_table || ' AND ' || live_role);
  PERFORM pg_extension_config_dump('weir.row_grants', 'WHERE ' || live_role);
  PERFORM pg_extension_config_dump('weir.pii_grants', 'WHERE ' || live_role);
END
$$;

CREATE VIEW weir.foreign_tables AS
  SELECT t.ftrelid::regclass AS relation
  FROM pg_foreign_table t
  JOIN pg_foreign_server s ON s.oid = t.ftserver
  JOIN pg_foreign_data_wrapper w ON w.oid = s.srvfdw
  WHERE w.fdwhandler = 'weir.handler'::regproc;

GRANT SELECT ON weir.classes, weir.shipped_classes TO PUBLIC;
GRANT SELECT ON weir.tables, weir.classification, weir.row_grants, weir.pii_grants, weir.row_policies,
  weir.recognisers, weir.review_requests, weir.history TO weir_steward;
GRANT INSERT, UPDATE (mask, scopes_rows), DELETE ON weir.classes TO weir_steward;
GRANT UPDATE (class, status) ON weir.classification TO weir_steward;


-- What happens around every change of policy: it is checked, recorded, and carried to whatever
-- was derived from the old policy. Nothing in this file is for users to call.

CREATE FUNCTION weir.require_unrestricted() RETURNS void
  LANGUAGE c AS 'MODULE_PATHNAME', 'require_unrestricted_wrapper';
CREATE FUNCTION weir.audit_change(relation text, column_name text, detail text) RETURNS void
  LANGUAGE c AS 'MODULE_PATHNAME', 'audit_change_wrapper';
CREATE FUNCTION weir.forget_statistics(target regclass) RETURNS void
  LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'forget_statistics_wrapper';
CREATE FUNCTION weir.declare_column(target regclass, identity text) RETURNS text
  LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'declare_column_wrapper';
CREATE FUNCTION weir.renamed_condition(target regclass, condition text, old_name text, new_name text) RETURNS text
  LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'renamed_condition_wrapper';

-- The role behind a call, which current_user is not inside a SECURITY DEFINER function.
CREATE FUNCTION weir.actor() RETURNS text
  LANGUAGE sql STABLE
  RETURN coalesce(nullif(current_setting('role'), 'none'), session_user);

CREATE FUNCTION weir.record(action text, target regclass, column_name text, detail text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  INSERT INTO weir.history (role, action, relation, column_name, detail)
  VALUES (weir.actor(), record.action, target::text, record.column_name, record.detail);
  PERFORM weir.audit_change(target::text, column_name, concat_ws(': ', action, detail));
END
$$;

CREATE FUNCTION weir.require_text(what text, given text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF coalesce(given, '') !~ '[^[:space:]]' THEN
    RAISE invalid_parameter_value USING MESSAGE = format('%s must not be empty', what);
  ELSIF length(given) > 500 THEN
    RAISE program_limit_exceeded USING MESSAGE = format('%s must be at most 500 characters long', what);
  END IF;
END
$$;

CREATE FUNCTION weir.class_named(wanted text) RETURNS weir.classes
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  named weir.classes;
BEGIN
  SELECT * INTO named FROM weir.classes WHERE class = wanted;
  IF NOT FOUND THEN
    RAISE undefined_object USING
      MESSAGE = format('class "%s" does not exist', wanted),
      HINT = (SELECT format('The classes are %s.', string_agg(class, ', ' ORDER BY class)) FROM weir.classes);
  END IF;
  RETURN named;
END
$$;

CREATE FUNCTION weir.require_governable(target regclass) RETURNS void
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF NOT EXISTS (
    SELECT FROM pg_class
    WHERE oid = target AND relpersistence <> 't'
      AND relnamespace NOT IN (SELECT oid FROM pg_namespace WHERE nspname IN ('pg_catalog', 'information_schema', 'weir'))
      AND (relkind IN ('r', 'p') OR EXISTS (SELECT FROM weir.foreign_tables WHERE relation = target))
  ) THEN
    RAISE wrong_object_type USING
      MESSAGE = format('"%s" cannot be governed', target),
      DETAIL = 'Weir governs its own foreign tables and ordinary tables, except temporary and system ones.';
  END IF;
END
$$;

-- An ordinary table comes under review only through a steward who may read it anyway.
CREATE FUNCTION weir.require_reader(target regclass) RETURNS void
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF target NOT IN (TABLE weir.foreign_tables) AND NOT has_table_privilege(weir.actor(), target, 'SELECT') THEN
    RAISE insufficient_privilege USING
      MESSAGE = format('permission denied for table %s', target),
      HINT = format('Its owner can run GRANT SELECT ON %s TO %I.', target, weir.actor());
  ELSIF EXISTS (
    SELECT FROM pg_class JOIN pg_roles ON rolname = weir.actor()
    WHERE pg_class.oid = target AND relrowsecurity AND NOT rolbypassrls AND NOT pg_has_role(rolname, relowner, 'USAGE')
      AND NOT EXISTS (SELECT FROM weir.tables WHERE relation = target AND generated_filter IS NOT NULL)
  ) THEN
    RAISE insufficient_privilege USING
      MESSAGE = format('permission denied to scan table %s', target),
      DETAIL = 'It has row security, and a scan would read rows that its policies hide from you.';
  END IF;
END
$$;

-- Makes changes to one table's policy take turns. Under REPEATABLE READ the later one fails.
CREATE FUNCTION weir.begin_change(target regclass) RETURNS weir.tables
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  review weir.tables;
BEGIN
  PERFORM weir.require_governable(target);
  IF NOT EXISTS (SELECT FROM weir.tables WHERE relation = target) THEN
    PERFORM weir.require_reader(target);
  END IF;
  INSERT INTO weir.hash_key
  SELECT 1, sha384(uuid_send(gen_random_uuid()) || uuid_send(gen_random_uuid()) || uuid_send(gen_random_uuid()))
  WHERE NOT EXISTS (SELECT FROM weir.hash_key)
  ON CONFLICT DO NOTHING;
  INSERT INTO weir.tables (relation) VALUES (target)
  ON CONFLICT (relation) DO UPDATE SET relation = excluded.relation
  RETURNING * INTO review;
  -- A table that lost a part of its classification must not open again when it is recounted.
  IF review.status = 'approved'
     AND review.classified > (SELECT count(*) FROM weir.classification WHERE relation = target) THEN
    UPDATE weir.tables SET status = 'pending' WHERE relation = target RETURNING * INTO review;
  END IF;
  RETURN review;
END
$$;

CREATE FUNCTION weir.recount(target regclass) RETURNS void
LANGUAGE sql BEGIN ATOMIC
  UPDATE weir.tables SET classified = (SELECT count(*) FROM weir.classification WHERE relation = target)
  WHERE relation = target;
END;

CREATE FUNCTION weir.apply(target regclass) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  queued_column record;
  declared name;
BEGIN
  IF NOT EXISTS (SELECT FROM weir.foreign_tables WHERE relation = target) THEN
    PERFORM weir.generate(target);
    RETURN;
  END IF;
  -- A parent's statistics hold values of its children.
  PERFORM weir.forget_statistics(relation) FROM (
    WITH RECURSIVE line (relation) AS (
      SELECT target::oid UNION SELECT inhparent FROM pg_inherits JOIN line ON inhrelid = relation)
    TABLE line) AS line;
  FOR queued_column IN
    SELECT c.attname, c.identity FROM weir.classification c JOIN weir.tables t USING (relation)
    WHERE relation = target AND c.queued AND c.status = 'approved' ORDER BY array_position(t.seen, c.identity)
  LOOP
    declared := weir.declare_column(target, queued_column.identity);
    UPDATE weir.classification SET queued = false, attname = declared
    WHERE relation = target AND attname = queued_column.attname;
  END LOOP;
END
$$;

-- Any role can keep its own request locked, which must not hold up a decision.
CREATE FUNCTION weir.drop_requests(target regclass) RETURNS void
LANGUAGE sql BEGIN ATOMIC
  DELETE FROM weir.review_requests WHERE relation = target AND requested_by IN (
    SELECT requested_by FROM weir.review_requests WHERE relation = target FOR UPDATE SKIP LOCKED);
END;

CREATE FUNCTION weir.set_status(target regclass, wanted weir.review_status) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF wanted <> 'pending' THEN
    PERFORM weir.drop_requests(target);
  END IF;
  UPDATE weir.tables SET status = wanted WHERE relation = target AND status <> wanted;
  IF FOUND THEN
    PERFORM weir.record(wanted, target, NULL, NULL);
  END IF;
  PERFORM weir.apply(target);
END
$$;

CREATE FUNCTION weir.before_any_change() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM weir.require_unrestricted();
  RETURN NULL;
END
$$;

DO $$
DECLARE
  guarded name;
BEGIN
  FOREACH guarded IN ARRAY '{classes,tables,classification,row_grants,pii_grants,row_policies,recognisers}'::name[] LOOP
    EXECUTE format('CREATE TRIGGER unrestricted BEFORE INSERT OR UPDATE OR DELETE ON weir.%I
                    EXECUTE FUNCTION weir.before_any_change()', guarded);
  END LOOP;
END
$$;

CREATE FUNCTION weir.before_class_change() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF TG_OP = 'DELETE' THEN
    IF pg_trigger_depth() = 1 AND old.class IN (SELECT class FROM weir.shipped_classes) THEN
      RAISE dependent_objects_still_exist USING
        MESSAGE = format('class "%s" ships with Weir and cannot be deleted', old.class);
    END IF;
    RETURN old;
  END IF;
  new.mask := coalesce(new.mask, CASE WHEN new.scopes_rows THEN 'none' ELSE 'redact' END);
  -- A restore brings the shipped classes that stewards changed, before anything that uses them.
  DELETE FROM weir.classes c
  WHERE class = new.class AND (class, mask, scopes_rows) IN (TABLE weir.shipped_classes)
    AND class NOT IN (SELECT class FROM weir.classification UNION ALL SELECT class FROM weir.row_grants
                      UNION ALL SELECT class FROM weir.pii_grants UNION ALL SELECT class FROM weir.recognisers);
  RETURN new;
END
$$;
CREATE TRIGGER before_change BEFORE INSERT OR DELETE ON weir.classes
  FOR EACH ROW EXECUTE FUNCTION weir.before_class_change();

CREATE FUNCTION weir.after_class_change() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF TG_OP = 'DELETE' THEN
    PERFORM weir.record('delete class', NULL, NULL, old.class);
  ELSE
    PERFORM weir.record('define class', NULL, NULL,
      format('%s has mask %s', new.class, new.mask) || CASE WHEN new.scopes_rows THEN ' and scopes rows' ELSE '' END);
  END IF;
  RETURN NULL;
END
$$;
CREATE TRIGGER after_change AFTER INSERT OR UPDATE OR DELETE ON weir.classes
  FOR EACH ROW EXECUTE FUNCTION weir.after_class_change();

CREATE FUNCTION weir.before_reclassifying() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  -- Stewards can set neither scanned_at, which a scan does, nor the class's meaning, which the
  -- foreign key does.
  IF (new.scanned_at, new.mask, new.scopes_rows) IS NOT DISTINCT FROM (old.scanned_at, old.mask, old.scopes_rows) THEN
    SELECT true, 1, format('decided by %s', weir.actor()) INTO new.explicit, new.confidence, new.evidence;
  END IF;
  SELECT mask, scopes_rows INTO new.mask, new.scopes_rows FROM weir.class_named(new.class);
  RETURN new;
END
$$;
CREATE TRIGGER before_change BEFORE UPDATE OF class ON weir.classification
  FOR EACH ROW EXECUTE FUNCTION weir.before_reclassifying();

-- Whether the first path leads through the second.
CREATE FUNCTION weir.is_beneath(path text[], ancestor text[]) RETURNS boolean
  LANGUAGE sql IMMUTABLE
  RETURN cardinality(path) > cardinality(ancestor) AND path[:cardinality(ancestor)] = ancestor;

CREATE FUNCTION weir.after_reclassifying() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  changed record;
  review weir.tables;
BEGIN
  FOR changed IN
    SELECT relation, bool_or(n.status = 'approved' AND o.status <> 'approved') AS approves,
           array_agg(n.column_name ORDER BY attname, path) AS names,
           array_agg(format('class %s, %s', n.class, n.status) || format(' (was %s, %s)', o.class, o.status)
                     ORDER BY attname, path) AS details
    FROM old_rows o JOIN new_rows n USING (relation, attname, path)
    WHERE (o.class, o.status, o.explicit, o.mask, o.scopes_rows) <> (n.class, n.status, n.explicit, n.mask, n.scopes_rows)
    GROUP BY relation ORDER BY relation
  LOOP
    review := weir.begin_change(changed.relation);
    PERFORM weir.record('review column', changed.relation, name, detail)
    FROM unnest(changed.names, changed.details) AS each (name, detail);
    -- A steward's class covers all that lies beneath it, so the scanner's classes there go.
    DELETE FROM weir.classification c USING new_rows n
    WHERE n.relation = changed.relation AND n.explicit
      AND (c.relation, c.attname) = (n.relation, n.attname) AND NOT c.explicit AND c.status <> 'denied'
      AND weir.is_beneath(c.path, n.path);
    PERFORM weir.recount(changed.relation);
    IF changed.approves AND review.status <> 'denied' AND review.identity IS NOT NULL AND NOT EXISTS (
      SELECT FROM weir.classification WHERE relation = changed.relation AND status = 'pending' AND path = '{}' AND NOT queued
    ) THEN
      PERFORM weir.set_status(changed.relation, 'approved');
    ELSE
      PERFORM weir.apply(changed.relation);
    END IF;
  END LOOP;
  RETURN NULL;
END
$$;
CREATE TRIGGER after_change AFTER UPDATE ON weir.classification
  REFERENCING OLD TABLE AS old_rows NEW TABLE AS new_rows EXECUTE FUNCTION weir.after_reclassifying();

-- Carries the classification and the row policies over to a column's new name.
CREATE FUNCTION weir.follow_rename(renamed regclass, old_name name, new_name name) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  target regclass;
  review weir.tables;
BEGIN
  FOR target IN
    WITH RECURSIVE family (relation) AS (
      SELECT renamed::oid UNION SELECT inhrelid FROM pg_inherits JOIN family ON inhparent = relation)
    SELECT relation FROM family WHERE weir.is_reviewed(relation)
  LOOP
    review := weir.begin_change(target);
    IF EXISTS (SELECT FROM weir.classification WHERE relation = target AND attname = new_name AND scopes_rows) THEN
      RAISE duplicate_column USING
        MESSAGE = format('the name "%s" belongs to a column that scopes the rows of "%s"', new_name, target);
    END IF;
    DELETE FROM weir.classification WHERE relation = target AND attname = new_name;
    DELETE FROM weir.fingerprints WHERE relation = target AND attname = new_name;
    UPDATE weir.classification SET attname = new_name WHERE relation = target AND attname = old_name;
    UPDATE weir.classification SET identity = new_name, remote_name = new_name
    WHERE relation = target AND attname = new_name AND identity IS NOT NULL AND target NOT IN (TABLE weir.foreign_tables);
    UPDATE weir.fingerprints SET attname = new_name WHERE relation = target AND attname = old_name;
    UPDATE weir.row_policies
    SET using_expr = weir.renamed_condition(target, using_expr, old_name, new_name),
        attnames = array_replace(attnames, old_name, new_name)
    WHERE relation = target AND old_name = ANY (attnames);
    PERFORM weir.recount(target);
    PERFORM weir.record('rename column', target, new_name, format('was %s', old_name));
    IF EXISTS (SELECT FROM pg_attribute WHERE attrelid = review.masking_view AND attname = old_name) THEN
      EXECUTE format('ALTER VIEW %s RENAME COLUMN %I TO %I', review.masking_view, old_name, new_name);
    END IF;
    PERFORM weir.generate(target);
  END LOOP;
END
$$;

-- Sees past the transaction's snapshot, so that an old one cannot hide a review from the triggers.
CREATE FUNCTION weir.is_reviewed(target regclass) RETURNS boolean
  LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'is_reviewed_wrapper';

CREATE FUNCTION weir.after_rename() RETURNS event_trigger
  LANGUAGE c AS 'MODULE_PATHNAME', 'after_rename';
CREATE EVENT TRIGGER weir_follow_renames ON ddl_command_end
  WHEN TAG IN ('ALTER TABLE', 'ALTER FOREIGN TABLE', 'ALTER VIEW', 'ALTER MATERIALIZED VIEW', 'ALTER TYPE')
  EXECUTE FUNCTION weir.after_rename();

CREATE FUNCTION weir.after_drop() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  dropped record;
  policy_name text;
BEGIN
  FOR dropped IN
    SELECT objid, objsubid, object_type, object_identity, address_names[3] AS attname
    FROM pg_event_trigger_dropped_objects()
    WHERE classid = 'pg_class'::regclass AND NOT is_temporary AND object_type ~ '^(foreign )?table|^view$'
  LOOP
    IF dropped.objsubid = 0 THEN
      PERFORM weir.drop_requests(dropped.objid);
    END IF;
    IF dropped.object_type = 'view' THEN
      IF EXISTS (SELECT FROM weir.tables WHERE masking_view = dropped.objid) THEN
        UPDATE weir.tables SET masking_view = NULL WHERE masking_view = dropped.objid;
      END IF;
    ELSIF NOT weir.is_reviewed(dropped.objid) THEN
      CONTINUE;
    ELSIF dropped.objsubid = 0 THEN
      DELETE FROM weir.tables WHERE relation = dropped.objid;
      INSERT INTO weir.history (role, action, relation) VALUES (weir.actor(), 'drop table', dropped.object_identity);
    ELSE
      PERFORM weir.begin_change(dropped.objid);
      SELECT name INTO policy_name FROM weir.row_policies WHERE relation = dropped.objid AND dropped.attname = ANY (attnames);
      IF FOUND THEN
        RAISE dependent_objects_still_exist USING
          MESSAGE = format('cannot drop column %s because row policy "%s" depends on it', dropped.object_identity, policy_name),
          HINT = format('A member of weir_steward can run SELECT weir.drop_row_policy(%L, %L).', policy_name, dropped.objid::regclass);
      END IF;
      -- A foreign column's class stays with the source's column. An ordinary one has only its name.
      IF dropped.object_type = 'table column' THEN
        DELETE FROM weir.classification WHERE relation = dropped.objid AND attname = dropped.attname;
        PERFORM weir.recount(dropped.objid);
      END IF;
    END IF;
  END LOOP;
END
$$;
CREATE EVENT TRIGGER weir_follow_drops ON sql_drop EXECUTE FUNCTION weir.after_drop();

REVOKE ALL ON FUNCTION weir.require_unrestricted, weir.audit_change, weir.forget_statistics, weir.declare_column,
  weir.renamed_condition, weir.actor, weir.record, weir.require_text, weir.class_named, weir.require_governable,
  weir.begin_change, weir.recount, weir.apply, weir.set_status, weir.before_any_change, weir.before_class_change,
  weir.after_class_change, weir.before_reclassifying, weir.is_beneath, weir.after_reclassifying, weir.follow_rename,
  weir.require_reader, weir.drop_requests, weir.is_reviewed, weir.after_rename, weir.after_drop FROM PUBLIC;


-- Scanning: the proposals of a sample, merged into the classification. A scan can close a column,
-- and never opens one.

CREATE TYPE weir.finding AS (
  attname name, path text[], remote_name text, identity text, remote_type text, queued boolean,
  class text, confidence real, evidence text, fingerprint text
);

-- Gives the table's identity, its columns' identities and the findings. `extent` is 'changes' (which
-- proposes classes only for new and changed columns), 'contents' (for all), or 'source' (which also
-- queues columns that the definition left out from the start).
CREATE FUNCTION weir.inspect(target regclass, extent text) RETURNS text
  LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'inspect_wrapper';

-- An owner can point a second column at a source's column. If a steward protected any part of the
-- first, that is what a scan proposes for all of the second.
CREATE FUNCTION weir.with_known_classes(target regclass, findings weir.finding[]) RETURNS weir.finding[]
LANGUAGE sql STABLE BEGIN ATOMIC
  WITH known AS (
    SELECT DISTINCT ON (f.attname) f.attname, jsonb_build_object(
      'class', CASE c.mask WHEN 'none' THEN 'secret' ELSE c.class END, 'confidence', 1,
      'evidence', format('a steward protected it as "%s"', c.column_name)) AS proposal
    FROM unnest(findings) f
    JOIN weir.classification whole ON (whole.relation, whole.identity) = (target, f.identity) AND whole.attname <> f.attname
    JOIN weir.classification c ON (c.relation, c.attname) = (target, whole.attname)
    WHERE NOT c.scopes_rows AND (c.explicit AND c.mask <> 'none' OR c.status = 'denied')
    ORDER BY f.attname, c.path)
  SELECT ARRAY(
    SELECT jsonb_populate_record(f, coalesce(k.proposal, '{}')) FROM unnest(findings) f LEFT JOIN known k USING (attname)
    WHERE k.proposal IS NULL OR f.path = '{}');
END;

CREATE FUNCTION weir.merge_scan(target regclass, extent text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  review weir.tables := weir.begin_change(target);
  inspected jsonb;
  findings weir.finding[];
  replaced boolean;
  changed name[];
  added bigint;
BEGIN
  inspected := weir.inspect(target, extent);
  findings := ARRAY(SELECT f FROM jsonb_populate_recordset(NULL::weir.finding, inspected -> 'findings') f);
  replaced := coalesce(review.identity <> inspected ->> 'identity', false);
  IF replaced AND review.status = 'approved' THEN
    PERFORM weir.set_status(target, 'pending');
  ELSIF NOT replaced THEN
    findings := weir.with_known_classes(target, findings);
  END IF;

  -- A column that is no longer the reviewed one keeps only the decisions that protect it.
  changed := ARRAY(
    SELECT attname FROM weir.classification c JOIN unnest(findings) f USING (attname, path)
    WHERE relation = target AND path = '{}'
      AND (replaced OR (c.identity, c.remote_type) <> (f.identity, f.remote_type)
           OR c.identity IS NULL AND f.identity IS NOT NULL AND c.status = 'approved'));
  UPDATE weir.classification
  SET status = CASE status WHEN 'denied' THEN status ELSE 'pending' END,
      explicit = explicit AND (class <> 'none' OR path = '{}' AND identity IS NULL)
  WHERE relation = target AND attname = ANY (changed);
  DELETE FROM weir.classification
  WHERE relation = target AND NOT explicit AND status <> 'denied' AND NOT scopes_rows
    AND (attname = ANY (changed) AND path <> '{}' OR attname NOT IN (SELECT attname FROM unnest(findings)));
  PERFORM weir.recount(target);

  UPDATE weir.classification c
  SET remote_name = f.remote_name, identity = f.identity, remote_type = f.remote_type, queued = f.queued,
      scanned_at = clock_timestamp()
  FROM unnest(findings) f
  WHERE c.relation = target AND (c.attname, c.path) = (f.attname, f.path) AND c.path = '{}'
    AND (f.identity IS NOT NULL OR replaced);
  -- An identity from the old table could match an unrelated column of the new one.
  UPDATE weir.classification SET identity = NULL
  WHERE replaced AND relation = target AND attname NOT IN (SELECT attname FROM unnest(findings));
  UPDATE weir.classification SET queued = false
  WHERE relation = target AND queued AND attname NOT IN (SELECT attname FROM unnest(findings) WHERE queued);

  findings := ARRAY(
    SELECT f FROM unnest(findings) f JOIN weir.classes k USING (class)
    WHERE (f.path = '{}' OR NOT k.scopes_rows) AND NOT EXISTS (
      SELECT FROM weir.classification c
      WHERE c.relation = target AND c.attname = f.attname
        AND (c.explicit AND weir.is_beneath(f.path, c.path)
             -- A harmless new field of an open column is already as open as it would be.
             OR f.path <> '{}' AND f.class = 'none' AND c.path = '{}' AND c.class = 'none' AND c.status = 'approved')));

  -- Personal data in a field that was open closes its whole column.
  UPDATE weir.classification SET status = 'pending'
  WHERE relation = target AND path = '{}' AND status = 'approved' AND attname IN (
    SELECT attname FROM weir.classification c JOIN unnest(findings) f USING (attname, path)
    WHERE c.relation = target AND c.class = 'none' AND c.status = 'approved' AND NOT c.explicit AND f.class <> 'none');
  UPDATE weir.classification c
  SET class = f.class, confidence = f.confidence, evidence = f.evidence, scanned_at = clock_timestamp(),
      status = CASE WHEN c.status = 'approved' AND f.class <> 'none' THEN 'pending' ELSE c.status END
  FROM unnest(findings) f
  WHERE c.relation = target AND (c.attname, c.path) = (f.attname, f.path) AND NOT c.explicit
    AND (c.class = 'none' OR c.status = 'pending' AND f.class <> 'none' AND NOT c.scopes_rows);

  INSERT INTO weir.classification (relation, attname, path, remote_name, identity, remote_type, queued,
                                   class, mask, scopes_rows, confidence, evidence, scanned_at)
  SELECT target, attname, path, remote_name, identity, remote_type, queued,
         class, mask, scopes_rows, confidence, evidence, clock_timestamp()
  FROM unnest(findings) JOIN weir.classes USING (class)
  ON CONFLICT DO NOTHING;
  GET DIAGNOSTICS added = ROW_COUNT;
  PERFORM weir.recount(target);

  INSERT INTO weir.fingerprints
  SELECT target, attname, fingerprint FROM unnest(findings) WHERE path = '{}' AND fingerprint IS NOT NULL
  ON CONFLICT (relation, attname) DO UPDATE SET fingerprint = excluded.fingerprint;
  UPDATE weir.tables
  SET identity = inspected ->> 'identity', seen = ARRAY(SELECT jsonb_array_elements_text(inspected -> 'seen')),
      scanned_at = CASE WHEN extent = 'changes' THEN coalesce(scanned_at, clock_timestamp()) ELSE clock_timestamp() END
  WHERE relation = target;
  IF added > 0 THEN
    PERFORM weir.record('scan', target, NULL, format('new proposals: %s', added));
    PERFORM weir.generate(target);
  END IF;
END
$$;

CREATE FUNCTION weir.scan(target regclass)
  RETURNS TABLE (column_name text, class text, status text, confidence real, evidence text)
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp BEGIN ATOMIC
  SELECT weir.merge_scan(target, 'contents');
  SELECT c.column_name, c.class, c.status, c.confidence, c.evidence
  FROM weir.classification c LEFT JOIN pg_attribute a ON (a.attrelid, a.attname) = (c.relation, c.attname)
  WHERE c.relation = target ORDER BY a.attnum, c.attname, c.path;
END;

CREATE FUNCTION weir.check_recogniser(name text, class text, column_pattern text, value_pattern text) RETURNS void
  LANGUAGE c AS 'MODULE_PATHNAME', 'check_recogniser_wrapper';

CREATE FUNCTION weir.create_recogniser(name text, class text, column_pattern text DEFAULT NULL, value_pattern text DEFAULT NULL)
  RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM weir.require_text('the name of a recogniser', name);
  IF (weir.class_named(class)).scopes_rows THEN
    RAISE invalid_parameter_value USING
      MESSAGE = format('class "%s" scopes rows, so a scan may not propose it', class),
      HINT = 'Give each such column its class with weir.classify.';
  END IF;
  PERFORM weir.check_recogniser(name, class, column_pattern, value_pattern);
  INSERT INTO weir.recognisers VALUES (name, class, column_pattern, value_pattern) ON CONFLICT DO NOTHING;
  IF NOT FOUND THEN
    RAISE duplicate_object USING MESSAGE = format('recogniser "%s" already exists', name);
  END IF;
  PERFORM weir.record('create recogniser', NULL, NULL,
    format('%s proposes %s for columns %L and values %L', name, class, column_pattern, value_pattern));
END
$$;

CREATE FUNCTION weir.drop_recogniser(name text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  DELETE FROM weir.recognisers r WHERE r.name = drop_recogniser.name;
  IF NOT FOUND THEN
    RAISE undefined_object USING MESSAGE = format('recogniser "%s" does not exist', name);
  END IF;
  PERFORM weir.record('drop recogniser', NULL, NULL, name);
END
$$;

-- What the background worker scans next, most overdue first.
CREATE FUNCTION weir.due_for_scan(age interval) RETURNS SETOF regclass
LANGUAGE sql STABLE BEGIN ATOMIC
  SELECT relation FROM weir.foreign_tables FULL JOIN weir.tables USING (relation) JOIN pg_class c ON c.oid = relation
  WHERE relpersistence <> 't' AND status IS DISTINCT FROM 'denied' AND coalesce(scanned_at < now() - age, true)
  ORDER BY scanned_at NULLS FIRST, relation;
END;

-- One table that cannot be reached must not keep the worker from the others.
CREATE FUNCTION weir.scan_in_background(target regclass) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = '1s' AS $$
BEGIN
  PERFORM weir.merge_scan(target, 'contents');
EXCEPTION WHEN OTHERS THEN
  RAISE WARNING USING MESSAGE = format('could not scan "%s" for personal data: %s', target, SQLERRM);
END
$$;

REVOKE ALL ON FUNCTION weir.inspect, weir.with_known_classes, weir.merge_scan, weir.scan, weir.check_recogniser,
  weir.create_recogniser, weir.drop_recogniser, weir.due_for_scan, weir.scan_in_background FROM PUBLIC;
GRANT EXECUTE ON FUNCTION weir.scan, weir.create_recogniser, weir.drop_recogniser TO weir_steward;


-- Review: requests, the queue, and a steward's decisions.

-- Where a name such as 'email' or 'payload.user.email' is, as a column and the keys within it.
CREATE FUNCTION weir.place_named(target regclass, wanted text, OUT attname name, OUT path text[])
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  SELECT p.attname, p.path INTO attname, path FROM (
    SELECT c.attname, c.path FROM weir.classification c WHERE c.relation = target AND c.column_name = wanted
    UNION ALL
    SELECT a.attname, string_to_array(substr(wanted, length(a.attname) + 2), '.') FROM pg_attribute a
    WHERE a.attrelid = target AND a.attnum > 0 AND NOT a.attisdropped
      AND (a.attname::text = wanted OR a.atttypid IN ('jsonb'::regtype, 'json'::regtype) AND starts_with(wanted, a.attname || '.'))
  ) p ORDER BY length(p.attname) DESC, cardinality(p.path) LIMIT 1;
  IF NOT FOUND THEN
    RAISE undefined_column USING
      MESSAGE = format('column "%s" of "%s" does not exist', wanted, target),
      HINT = format('Columns that are new at the source appear after SELECT * FROM weir.scan(%L).', target);
  END IF;
END
$$;

-- Makes sure that a place has a row to decide on. A new field starts as its column stands.
CREATE FUNCTION weir.list_place(target regclass, wanted text, OUT attname name, OUT path text[])
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM weir.begin_change(target);
  SELECT * INTO attname, path FROM weir.place_named(target, wanted);
  INSERT INTO weir.classification (relation, attname, class, mask, scopes_rows)
  VALUES (target, list_place.attname, 'none', 'none', false) ON CONFLICT DO NOTHING;
  INSERT INTO weir.classification (relation, attname, path, class, mask, scopes_rows, status)
  SELECT target, c.attname, list_place.path, c.class, c.mask, c.scopes_rows, c.status FROM weir.classification c
  WHERE (c.relation, c.attname, c.path) = (target, list_place.attname, '{}') ON CONFLICT DO NOTHING;
  PERFORM weir.recount(target);
END
$$;

CREATE FUNCTION weir.classify(target regclass, target_column text, class text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  place record;
  kept text;
BEGIN
  place := weir.list_place(target, target_column);
  UPDATE weir.classification c SET class = classify.class
  WHERE (relation, attname, path) = (target, place.attname, place.path) RETURNING status INTO kept;
  IF kept <> 'approved' AND (SELECT status FROM weir.tables WHERE relation = target) = 'approved' THEN
    RAISE NOTICE USING
      MESSAGE = format('column "%s" of "%s" is still %s', target_column, target, kept),
      HINT = format('Open it with SELECT weir.approve(%L, %L).', target, target_column);
  END IF;
END
$$;

CREATE FUNCTION weir.approve(target regclass, target_column text DEFAULT NULL)
  RETURNS TABLE (column_name text, class text, mask text)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  place record;
  twin regclass;
BEGIN
  PERFORM weir.merge_scan(target, 'changes');
  IF target_column IS NULL THEN
    UPDATE weir.classification SET status = 'approved' WHERE relation = target AND status = 'pending';
    PERFORM weir.set_status(target, 'approved');
  ELSE
    place := weir.place_named(target, target_column);
    UPDATE weir.classification SET status = 'approved'
    WHERE (relation, attname) = (target, place.attname)
      AND (path = place.path OR status = 'pending' AND weir.is_beneath(path, place.path));
  END IF;

  SELECT other.relation INTO twin FROM weir.tables own JOIN weir.tables other USING (identity)
  WHERE own.relation = target AND other.relation <> target AND identity <> ''
    AND (other.status = 'denied' OR other.has_row_policies AND NOT own.has_row_policies OR EXISTS (
      SELECT c.identity, c.path, c.class FROM weir.classification c
      WHERE c.relation = other.relation AND c.explicit AND c.class <> 'none'
      EXCEPT SELECT c.identity, c.path, c.class FROM weir.classification c WHERE c.relation = target));
  IF FOUND THEN
    RAISE WARNING USING
      MESSAGE = format('"%s" reads the same source table as "%s", which has rules that it lacks', target, twin),
      HINT = 'Compare the two in weir.policies.';
  END IF;

  RETURN QUERY
  SELECT c.column_name, c.class, c.mask
  FROM weir.classification c LEFT JOIN pg_attribute a ON (a.attrelid, a.attname) = (c.relation, c.attname)
  WHERE c.relation = target AND c.status = 'approved' AND c.mask <> 'none' ORDER BY a.attnum, c.path;
END
$$;

-- Leaves alone the tables that were denied, and ordinary tables that no steward has touched.
CREATE FUNCTION weir.approve_schema(target regnamespace)
  RETURNS TABLE (relation regclass, column_name text, class text, mask text)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  FOR relation IN
    SELECT c.oid FROM pg_class c LEFT JOIN weir.tables t ON t.relation = c.oid
    WHERE c.relnamespace = target AND coalesce(t.status <> 'denied', c.oid IN (TABLE weir.foreign_tables))
    ORDER BY c.relname
  LOOP
    RETURN QUERY SELECT relation, a.* FROM weir.approve(relation) a;
  END LOOP;
  IF NOT FOUND THEN
    RAISE WARNING USING MESSAGE = format('schema "%s" has no table to approve', target);
  END IF;
END
$$;

CREATE FUNCTION weir.deny(target regclass, target_column text DEFAULT NULL) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  place record;
BEGIN
  IF target_column IS NULL THEN
    PERFORM weir.begin_change(target);
    PERFORM weir.set_status(target, 'denied');
  ELSE
    place := weir.list_place(target, target_column);
    UPDATE weir.classification SET status = 'denied'
    WHERE (relation, attname) = (target, place.attname)
      AND (path = place.path OR place.path <> '{}' AND weir.is_beneath(path, place.path));
  END IF;
END
$$;

CREATE FUNCTION weir.request_review(target regclass, reason text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM weir.require_governable(target);
  PERFORM weir.require_text('the reason', reason);
  INSERT INTO weir.review_requests (relation, requested_by, reason) VALUES (target, weir.actor(), request_review.reason)
  ON CONFLICT (relation, requested_by) DO UPDATE SET reason = excluded.reason, requested_at = excluded.requested_at;
  PERFORM weir.record('request review', target, NULL, reason);
END
$$;

-- A row for each table that waits or was asked for, and for each waiting column of an open table.
CREATE VIEW weir.review_queue AS
  SELECT relation, NULL AS column_name, coalesce(t.status::text, 'pending') AS status,
         NULL AS class, NULL::real AS confidence,
         CASE WHEN t.scanned_at IS NULL THEN 'not scanned yet' ELSE (
           SELECT format('%s of %s columns look personal', count(*) FILTER (WHERE mask <> 'none'), count(*))
           FROM weir.classification c WHERE c.relation = t.relation AND c.path = '{}') END AS evidence,
         r.requested_by, r.reason, coalesce(r.requested_at, t.scanned_at) AS since
  FROM weir.foreign_tables FULL JOIN weir.tables t USING (relation) FULL JOIN weir.review_requests r USING (relation)
  WHERE coalesce(t.status, 'pending') = 'pending' OR r.reason IS NOT NULL
  UNION ALL
  SELECT relation, c.column_name, 'pending', c.class, c.confidence,
         CASE WHEN c.queued THEN 'new at the source; ' ELSE '' END || coalesce(c.evidence, 'not scanned yet'),
         NULL, NULL, c.scanned_at
  FROM weir.classification c JOIN weir.tables t USING (relation)
  WHERE t.status = 'approved' AND (c.status = 'pending' OR c.queued AND c.status = 'approved');

REVOKE ALL ON FUNCTION weir.place_named, weir.list_place, weir.classify, weir.approve, weir.approve_schema, weir.deny
  FROM PUBLIC;
GRANT EXECUTE ON FUNCTION weir.classify, weir.approve, weir.approve_schema, weir.deny TO weir_steward;
GRANT SELECT ON weir.review_queue TO weir_steward;


-- Access: grants of rows and of raw values, row policies, and what they add up to.

CREATE FUNCTION weir.require_role(wanted regrole) RETURNS void
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF NOT EXISTS (SELECT FROM pg_roles WHERE oid = wanted) THEN
    RAISE undefined_object USING MESSAGE = format('role "%s" does not exist', wanted);
  END IF;
END
$$;

CREATE FUNCTION weir.expiry(valid_for interval) RETURNS timestamptz
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF valid_for <= '0' THEN
    RAISE invalid_parameter_value USING MESSAGE = 'valid_for must be a positive interval';
  END IF;
  RETURN clock_timestamp() + valid_for;
END
$$;

CREATE FUNCTION weir.add_row_grant(wanted weir.row_grants) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM weir.require_role(wanted.role);
  IF NOT (weir.class_named(wanted.class)).scopes_rows THEN
    RAISE invalid_parameter_value USING
      MESSAGE = format('class "%s" does not scope rows', wanted.class),
      HINT = 'Raw values of a masked class are granted with weir.grant_pii.';
  ELSIF wanted.value IS NULL THEN
    RAISE null_value_not_allowed USING
      MESSAGE = 'a granted value must not be null',
      HINT = 'Only weir.grant_all_rows shows the rows that have no value.';
  ELSIF length(wanted.value) > 500 THEN
    RAISE program_limit_exceeded USING MESSAGE = 'a granted value must be at most 500 characters long';
  END IF;
  INSERT INTO weir.row_grants SELECT wanted.*
  ON CONFLICT (role, class, all_rows, value) DO UPDATE SET expires_at = excluded.expires_at;
  PERFORM weir.record('grant rows', NULL, NULL, concat(
    wanted.class, CASE WHEN wanted.all_rows THEN ', all' ELSE format(' %L', wanted.value) END,
    ' to ', wanted.role, ' until ' || wanted.expires_at::text));
END
$$;

CREATE FUNCTION weir.grant_rows(role regrole, class text, value text, valid_for interval DEFAULT NULL) RETURNS void
  LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
  BEGIN ATOMIC SELECT weir.add_row_grant((role, class, false, value, weir.expiry(valid_for))); END;

CREATE FUNCTION weir.grant_all_rows(role regrole, class text, valid_for interval DEFAULT NULL) RETURNS void
  LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
  BEGIN ATOMIC SELECT weir.add_row_grant((role, class, true, '', weir.expiry(valid_for))); END;

-- Revoking what was never granted is more likely a slip than a wish, and must not look like success.
CREATE FUNCTION weir.record_revoke(revoked boolean, action text, role regrole, what text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF revoked THEN
    PERFORM weir.record(action, NULL, NULL, format('%s from %s', what, role));
  ELSE
    RAISE WARNING USING
      MESSAGE = format('role %s has no such grant of its own', role),
      HINT = 'The view weir.policies shows which roles hold what.';
  END IF;
END
$$;

CREATE FUNCTION weir.revoke_rows(role regrole, class text, value text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  DELETE FROM weir.row_grants g
  WHERE (g.role, g.class, g.all_rows, g.value) = (revoke_rows.role, revoke_rows.class, false, revoke_rows.value);
  PERFORM weir.record_revoke(FOUND, 'revoke rows', role, format('%s %L', class, value));
END
$$;

-- Takes away single values too, so that afterwards the role holds no rows of the class.
CREATE FUNCTION weir.revoke_all_rows(role regrole, class text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  DELETE FROM weir.row_grants g WHERE (g.role, g.class) = (revoke_all_rows.role, revoke_all_rows.class);
  PERFORM weir.record_revoke(FOUND, 'revoke rows', role, class || ', all');
END
$$;

CREATE FUNCTION weir.grant_pii(role regrole, class text, valid_for interval, reason text, automatic boolean DEFAULT false)
  RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  expiry timestamptz := weir.expiry(valid_for);
BEGIN
  PERFORM weir.require_role(role), weir.require_text('the reason', reason);
  IF (weir.class_named(class)).mask = 'none' THEN
    RAISE invalid_parameter_value USING MESSAGE = format('class "%s" has no mask', class);
  ELSIF expiry IS NULL AND automatic IS NOT TRUE THEN
    RAISE null_value_not_allowed USING MESSAGE = 'only an automatic grant may have no valid_for';
  END IF;
  INSERT INTO weir.pii_grants VALUES (role, class, automatic IS TRUE, expiry, reason)
  ON CONFLICT ON CONSTRAINT pii_grants_pkey
  DO UPDATE SET automatic = excluded.automatic, expires_at = excluded.expires_at, reason = excluded.reason;
  PERFORM weir.record('grant pii', NULL, NULL, concat(
    class, ' to ', role, ' until ' || expiry::text, CASE WHEN automatic THEN ', automatic' END, ': ', reason));
END
$$;

CREATE FUNCTION weir.revoke_pii(role regrole, class text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  DELETE FROM weir.pii_grants g WHERE (g.role, g.class) = (revoke_pii.role, revoke_pii.class);
  PERFORM weir.record_revoke(FOUND, 'revoke pii', role, class);
END
$$;

CREATE FUNCTION weir.reveal(reason text) RETURNS void
  LANGUAGE c AS 'MODULE_PATHNAME', 'reveal_wrapper';
CREATE FUNCTION weir.restrict_session() RETURNS void
  LANGUAGE c AS 'MODULE_PATHNAME', 'restrict_session_wrapper';
CREATE FUNCTION weir.restrict_transaction() RETURNS void
  LANGUAGE c AS 'MODULE_PATHNAME', 'restrict_transaction_wrapper';

-- Runs as its caller, whose search path gives the condition its meaning, and then stores it.
CREATE FUNCTION weir.create_row_policy(name text, target regclass, role regrole, using_expr text) RETURNS void
  LANGUAGE c AS 'MODULE_PATHNAME', 'create_row_policy_wrapper';

CREATE FUNCTION weir.store_row_policy(name text, target regclass, role regrole, using_expr text, attnames json)
  RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM weir.require_text('the name of a row policy', name), weir.require_role(role), weir.begin_change(target);
  INSERT INTO weir.row_policies
  VALUES (target, name, role, using_expr, ARRAY(SELECT json_array_elements_text(attnames))) ON CONFLICT DO NOTHING;
  IF NOT FOUND THEN
    RAISE duplicate_object USING MESSAGE = format('row policy "%s" on "%s" already exists', name, target);
  END IF;
  UPDATE weir.tables SET has_row_policies = true WHERE relation = target;
  PERFORM weir.record('create row policy', target, NULL, format('%s for %s using %s', name, role, using_expr));
  PERFORM weir.apply(target);
END
$$;

CREATE FUNCTION weir.drop_row_policy(name text, target regclass) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM weir.begin_change(target);
  DELETE FROM weir.row_policies p WHERE relation = target AND p.name = drop_row_policy.name;
  IF NOT FOUND THEN
    RAISE undefined_object USING MESSAGE = format('row policy "%s" on "%s" does not exist', name, target);
  END IF;
  UPDATE weir.tables SET has_row_policies = EXISTS (SELECT FROM weir.row_policies WHERE relation = target)
  WHERE relation = target;
  PERFORM weir.record('drop row policy', target, NULL, name);
  PERFORM weir.apply(target);
END
$$;

CREATE VIEW weir.policies AS
  WITH holders (class, role, holds) AS (
    SELECT class, role, CASE WHEN all_rows THEN 'all rows' ELSE quote_literal(value) END FROM weir.row_grants
    WHERE coalesce(expires_at > clock_timestamp(), true) AND role IN (SELECT oid FROM pg_roles)
  ), readers (class, role, holds) AS (
    SELECT class, role, CASE WHEN automatic THEN 'automatic' ELSE 'after a reveal' END FROM weir.pii_grants
    WHERE coalesce(expires_at > clock_timestamp(), true) AND role IN (SELECT oid FROM pg_roles)
  )
  SELECT relation, 'closed' AS kind, NULL AS column_name, NULL AS class, NULL AS mask,
         format('the table is %s', coalesce(status, 'pending')) AS rule, '{}'::text[] AS grants
  FROM weir.foreign_tables FULL JOIN weir.tables USING (relation) WHERE status IS DISTINCT FROM 'approved'
  UNION ALL
  SELECT relation, 'closed', column_name, class, NULL, format('%s is %s', column_name, c.status), '{}'
  FROM weir.classification c JOIN weir.tables t USING (relation) WHERE t.status = 'approved' AND c.status <> 'approved'
  UNION ALL
  SELECT relation, 'mask', column_name, class, mask, format('%s(%s)', mask, column_name),
         ARRAY(SELECT format('%s: %s', role, holds) FROM readers r WHERE r.class = c.class ORDER BY 1)
  FROM weir.classification c WHERE status = 'approved' AND mask <> 'none'
  UNION ALL
  SELECT relation, 'row scope', column_name, class, NULL, format('%I IN (the granted values of %s)', attname, class),
         ARRAY(SELECT format('%s: %s', role, holds) FROM holders h WHERE h.class = c.class ORDER BY 1)
  FROM weir.classification c WHERE scopes_rows
  UNION ALL
  SELECT relation, 'row policy', NULL, NULL, NULL, using_expr, ARRAY[format('%s: policy %s', role, name)]
  FROM weir.row_policies;

CREATE FUNCTION weir.explain_access(target regclass, role regrole)
  RETURNS TABLE (column_name text, access text, reason text)
  LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'explain_access_wrapper';

REVOKE ALL ON FUNCTION weir.require_role, weir.expiry, weir.add_row_grant, weir.grant_rows, weir.grant_all_rows,
  weir.record_revoke, weir.revoke_rows, weir.revoke_all_rows, weir.grant_pii, weir.revoke_pii, weir.create_row_policy,
  weir.store_row_policy, weir.drop_row_policy, weir.explain_access FROM PUBLIC;
GRANT EXECUTE ON FUNCTION weir.grant_rows, weir.grant_all_rows, weir.revoke_rows, weir.revoke_all_rows, weir.grant_pii,
  weir.revoke_pii, weir.create_row_policy, weir.drop_row_policy, weir.explain_access TO weir_steward;
GRANT SELECT ON weir.policies TO weir_steward;


-- The audit trail, which lives in files beside the database.

CREATE FUNCTION weir.audit_lines(since timestamptz) RETURNS SETOF text
  LANGUAGE c AS 'MODULE_PATHNAME', 'audit_lines_wrapper';

-- Reads only the files that can hold records from `since` on.
CREATE FUNCTION weir.audit_since(since timestamptz)
  RETURNS TABLE (at timestamptz, event text, role text, login text, relation text, snapshot bigint, columns text[],
                 masked text[], raw text[], rows_filtered boolean, reason text, detail text, restricted boolean,
                 application text, pid integer)
LANGUAGE sql BEGIN ATOMIC
  SELECT r.* FROM weir.audit_lines(since) AS line, json_to_record(line::json) AS r (
    at timestamptz, event text, role text, login text, relation text, snapshot bigint, columns text[],
    masked text[], raw text[], rows_filtered boolean, reason text, detail text, restricted boolean,
    application text, pid integer)
  WHERE r.at >= coalesce(since, '-infinity');
END;

CREATE VIEW weir.audit_log AS SELECT * FROM weir.audit_since(NULL);

REVOKE ALL ON FUNCTION weir.audit_lines, weir.audit_since FROM PUBLIC;
GRANT EXECUTE ON FUNCTION weir.audit_lines, weir.audit_since TO weir_steward;
GRANT SELECT ON weir.audit_log TO weir_steward;


-- Ordinary tables: row security policies and a masking view, generated from the classification.
--
-- The generated SQL says which columns are masked and which filter rows. Who may see what is asked
-- of these four functions at each execution, for the current user. Every reader must be able to call
-- them, so weir.masked takes the key as an argument: the view reads it with its owner's privileges,
-- and a direct caller has none to give.

CREATE FUNCTION weir.admit(target regclass) RETURNS boolean
  LANGUAGE c STRICT STABLE PARALLEL RESTRICTED AS 'MODULE_PATHNAME', 'admit_wrapper';
CREATE FUNCTION weir.granted_values(target regclass, attname text) RETURNS text[]
  LANGUAGE c STRICT STABLE PARALLEL RESTRICTED AS 'MODULE_PATHNAME', 'granted_values_wrapper';
CREATE FUNCTION weir.policy_applies(target regclass, name text) RETURNS boolean
  LANGUAGE c STRICT STABLE PARALLEL RESTRICTED AS 'MODULE_PATHNAME', 'policy_applies_wrapper';
CREATE FUNCTION weir.masked(value anyelement, target regclass, attname text, key bytea) RETURNS anyelement
  LANGUAGE c STABLE PARALLEL RESTRICTED AS 'MODULE_PATHNAME', 'masked';

-- A view's columns have neither a length nor a domain's check, which a masked value could break.
CREATE FUNCTION weir.base_type(declared oid) RETURNS text
LANGUAGE sql STABLE BEGIN ATOMIC
  WITH RECURSIVE types AS (
    SELECT oid, typbasetype FROM pg_type WHERE oid = declared
    UNION ALL SELECT t.oid, t.typbasetype FROM pg_type t JOIN types ON t.oid = types.typbasetype)
  SELECT format_type(oid, -1) FROM types WHERE typbasetype = 0;
END;

-- NULL where every role sees every row.
CREATE FUNCTION weir.generated_filter(target regclass) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp BEGIN ATOMIC
  SELECT string_agg(term, ' AND ' ORDER BY term) FROM (
    SELECT format('(%1$s IS NULL OR %2$I::text = ANY (%1$s::text[]))',
                  format('(SELECT weir.granted_values(%L, %L))', target, attname), attname)
    FROM weir.classification WHERE relation = target AND scopes_rows
    UNION ALL
    SELECT '(' || string_agg(format('CASE WHEN (SELECT weir.policy_applies(%L, %L)) THEN %s ELSE false END',
                                    target, name, using_expr), ' OR ' ORDER BY name) || ')'
    FROM weir.row_policies WHERE relation = target
  ) AS terms (term);
END;

-- A view can only gain columns at its end. A column that comes later stays out until it is approved.
CREATE FUNCTION weir.generated_columns(review weir.tables) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp BEGIN ATOMIC
  SELECT string_agg(format('%s AS %I', CASE
      WHEN rules.open THEN value
      WHEN rules.hashed THEN format('weir.masked(%s, %L, %L, (SELECT key FROM weir.hash_key WHERE version = 1))',
                                    value, a.attrelid::regclass, a.attname)
      ELSE format('weir.masked(%s, %L, %L, NULL)', value, a.attrelid::regclass, a.attname)
    END, a.attname), ', ' ORDER BY shown.attnum, a.attnum)
  FROM pg_attribute a
  LEFT JOIN pg_attribute shown ON (shown.attrelid, shown.attname) = (review.masking_view, a.attname),
  format('%I::%s', a.attname, weir.base_type(a.atttypid)) AS value,
  LATERAL (
    SELECT bool_and(c.status = 'approved' AND c.mask = 'none') AS open, bool_or(c.mask = 'hash') AS hashed,
           bool_or(c.status = 'approved' AND c.path = '{}') AS approved
    FROM weir.classification c WHERE (c.relation, c.attname) = (a.attrelid, a.attname)) AS rules
  WHERE a.attrelid = review.relation AND a.attnum > 0 AND NOT a.attisdropped
    AND (shown.attnum IS NOT NULL OR rules.approved OR review.masking_view IS NULL AND review.status <> 'approved');
END;

-- Brings the generated objects in step with the classification. `new_view` names a view to create.
CREATE FUNCTION weir.generate(target regclass, new_view text DEFAULT NULL) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET standard_conforming_strings = on
  SET array_nulls = on SET transform_null_equals = off SET IntervalStyle = postgres
  SET client_min_messages = warning AS $$
DECLARE
  review weir.tables;
  filter text;
BEGIN
  SELECT * INTO review FROM weir.tables WHERE relation = target;
  IF review.generated_filter IS NULL AND new_view IS NULL THEN
    RETURN;
  END IF;
  filter := coalesce(weir.generated_filter(target), 'true');
  IF coalesce(new_view, review.masking_view::text) IS NOT NULL THEN
    -- The WITH query also keeps Postgres from writing through the view with its owner's privileges.
    EXECUTE format('CREATE %1$s WITH (security_barrier) AS WITH gate AS (SELECT weir.admit(%3$L))
                    SELECT %2$s FROM %3$s WHERE (TABLE gate) AND %4$s',
      coalesce('VIEW ' || new_view, 'OR REPLACE VIEW ' || review.masking_view::text),
      weir.generated_columns(review), target, filter);
    UPDATE weir.tables SET masking_view = coalesce(new_view::regclass, masking_view) WHERE relation = target;
  END IF;
  -- This locks the application's table, so it happens only on a change. Row security stays off while
  -- no rule needs it, since Postgres refuses COPY FROM under it.
  IF filter IS DISTINCT FROM review.generated_filter THEN
    UPDATE weir.tables SET generated_filter = filter WHERE relation = target;
    EXECUTE format('DROP POLICY IF EXISTS weir_rows ON %s', target);
    EXECUTE format('CREATE POLICY weir_rows ON %s USING (%s)', target, filter);
    EXECUTE format('ALTER TABLE %s %s ROW LEVEL SECURITY', target, CASE filter WHEN 'true' THEN 'DISABLE' ELSE 'ENABLE' END);
  END IF;
END
$$;

CREATE FUNCTION weir.govern(target regclass, view_name name DEFAULT NULL, OUT masking_view regclass, OUT raw_readers text[])
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  review weir.tables := weir.begin_change(target);
  entry pg_class;
BEGIN
  SELECT * INTO entry FROM pg_class WHERE oid = target;
  IF entry.relkind = 'f' THEN
    RAISE wrong_object_type USING
      MESSAGE = format('foreign table "%s" is always governed', target),
      HINT = format('Open it with SELECT weir.approve(%L).', target);
  ELSIF review.generated_filter IS NULL
        AND (entry.relrowsecurity OR EXISTS (SELECT FROM pg_policy WHERE polrelid = target)) THEN
    RAISE feature_not_supported USING
      MESSAGE = format('table "%s" has row security of its own', target),
      DETAIL = 'The masking view would show rows that its policies hide.',
      HINT = 'Drop its policies, disable row security, and state them with weir.create_row_policy.';
  END IF;
  PERFORM weir.require_reader(target), weir.merge_scan(target, 'changes');

  raw_readers := ARRAY(
    SELECT DISTINCT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
    FROM (SELECT coalesce(entry.relacl, acldefault('r', entry.relowner))
          UNION ALL SELECT attacl FROM pg_attribute WHERE attrelid = target) AS lists (acl), aclexplode(acl)
    ORDER BY 1);
  IF review.generated_filter IS NULL THEN
    EXECUTE format('CREATE POLICY weir_raw_readers ON %s TO %s USING (true)', target,
      CASE WHEN 'PUBLIC' = ANY (raw_readers) THEN 'PUBLIC'
           ELSE array_to_string(raw_readers || '{pg_read_all_data,pg_write_all_data}', ', ') END);
  END IF;
  IF review.masking_view IS NULL THEN
    PERFORM weir.generate(target,
      format('%s.%I', entry.relnamespace::regnamespace, coalesce(view_name, entry.relname || '_governed')));
  END IF;
  SELECT t.masking_view INTO masking_view FROM weir.tables t WHERE relation = target;
  EXECUTE format('GRANT SELECT ON %s TO %s WITH GRANT OPTION', masking_view, entry.relowner::regrole);
  PERFORM weir.record('govern', target, NULL,
    format('view %s; raw readers %s', masking_view, array_to_string(raw_readers, ', ')));
  IF review.status <> 'approved' THEN
    RAISE NOTICE USING
      MESSAGE = format('view "%s" yields no row until its table is approved', masking_view),
      HINT = format('Open it with SELECT weir.approve(%L).', target);
  END IF;
END
$$;

CREATE FUNCTION weir.ungovern(target regclass) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
DECLARE
  review weir.tables := weir.begin_change(target);
BEGIN
  IF review.generated_filter IS NULL THEN
    RAISE object_not_in_prerequisite_state USING MESSAGE = format('weir.govern was not called for "%s"', target);
  END IF;
  IF review.masking_view IS NOT NULL THEN
    EXECUTE format('DROP VIEW %s', review.masking_view);
  END IF;
  UPDATE weir.tables SET generated_filter = NULL WHERE relation = target;
  EXECUTE format('DROP POLICY IF EXISTS weir_rows ON %1$s; DROP POLICY IF EXISTS weir_raw_readers ON %1$s;
                  ALTER TABLE %1$s DISABLE ROW LEVEL SECURITY', target);
  PERFORM weir.record('ungovern', target, NULL, NULL);
END
$$;

-- The masking view would bypass such a policy, and Weir's own would outvote it.
CREATE FUNCTION weir.after_create_policy() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  target regclass;
BEGIN
  SELECT relation INTO target
  FROM pg_event_trigger_ddl_commands() JOIN pg_policy p ON p.oid = objid JOIN weir.tables ON relation = polrelid
  WHERE generated_filter IS NOT NULL AND polname NOT IN ('weir_rows', 'weir_raw_readers');
  IF FOUND THEN
    RAISE feature_not_supported USING
      MESSAGE = format('Weir generates the row security of table "%s"', target),
      HINT = 'State the rule with weir.create_row_policy, or call weir.ungovern first.';
  END IF;
END
$$;
CREATE EVENT TRIGGER weir_own_policies ON ddl_command_end WHEN TAG IN ('CREATE POLICY')
  EXECUTE FUNCTION weir.after_create_policy();

REVOKE ALL ON FUNCTION weir.base_type, weir.generated_filter, weir.generated_columns, weir.generate, weir.govern,
  weir.ungovern, weir.after_create_policy FROM PUBLIC;
GRANT EXECUTE ON FUNCTION weir.govern, weir.ungovern TO weir_steward;

CREATE FUNCTION weir.scalar_functions(OUT name text, OUT parameters text[]) RETURNS SETOF record
    LANGUAGE c IMMUTABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'scalar_functions_wrapper';

CREATE VIEW weir.functions AS
SELECT listed.name, listed.parameters, p.oid::regprocedure AS function,
       (SELECT min(o.oprname::text) FROM pg_catalog.pg_operator o WHERE o.oprcode = p.oid) AS operator
FROM weir.scalar_functions() listed
LEFT JOIN pg_catalog.pg_proc p
    ON p.pronamespace = 'pg_catalog'::regnamespace
    AND p.proname = listed.name::name
    AND listed.parameters = ARRAY(
        SELECT t.typname::text COLLATE "default"
        FROM unnest(p.proargtypes) WITH ORDINALITY parameter(type, position)
        JOIN pg_catalog.pg_type t ON t.oid = parameter.type
        ORDER BY parameter.position);
COMMENT ON VIEW weir.functions IS 'The scalar functions, operators and casts that Weir''s engine evaluates';
GRANT SELECT ON weir.functions TO PUBLIC;

CREATE FUNCTION weir.aggregate_function_names() RETURNS SETOF text
    LANGUAGE c IMMUTABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'aggregate_function_names_wrapper';

CREATE VIEW weir.aggregate_functions AS SELECT name FROM weir.aggregate_function_names() name;
COMMENT ON VIEW weir.aggregate_functions IS 'The aggregates and window functions that Weir''s engine computes';
GRANT SELECT ON weir.aggregate_functions TO PUBLIC;

CREATE FUNCTION weir.read_stats() RETURNS bigint[]
    LANGUAGE c AS 'MODULE_PATHNAME', 'stats_wrapper';
CREATE VIEW weir.stats AS
  SELECT n[1] AS running_queries, n[2] AS memory_bytes, n[3] AS queries, n[4] AS store_bytes, n[5] AS clickhouse_bytes,
         n[6] AS cache_hits, n[7] AS cache_misses, n[8] AS spill_files, n[9] AS spilled_bytes
  FROM weir.read_stats() AS n;
COMMENT ON VIEW weir.stats IS 'What the engine is doing, and has done since Postgres started, for all databases';
REVOKE ALL ON FUNCTION weir.read_stats FROM PUBLIC;
GRANT EXECUTE ON FUNCTION weir.read_stats TO pg_monitor;
GRANT SELECT ON weir.stats TO pg_monitor;

CREATE FUNCTION weir.clear_cache() RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'clear_cache_wrapper';
COMMENT ON FUNCTION weir.clear_cache IS 'Empties the column cache, for all databases';
REVOKE ALL ON FUNCTION weir.clear_cache FROM PUBLIC;


-- Creating and altering Iceberg tables through their foreign tables.

-- The foreign tables whose ALTER changes the Iceberg table, as long as that is the one with this UUID.
CREATE TABLE weir.managed_tables (
  relation regclass PRIMARY KEY,
  identity text NOT NULL
);
SELECT pg_extension_config_dump('weir.managed_tables', 'WHERE relation IN (SELECT oid FROM pg_catalog.pg_class)');
GRANT SELECT ON weir.managed_tables TO PUBLIC;

-- weir.home() of the database that may delete an Iceberg table's files. A copy of the embedded catalog
-- cannot know which of them the original needs.
CREATE TABLE weir.table_homes (
  identity text PRIMARY KEY,
  home text NOT NULL
);
SELECT pg_extension_config_dump('weir.table_homes', '');

CREATE FUNCTION weir.manage(target regclass) RETURNS void
  LANGUAGE c STRICT SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'manage_table_wrapper';
COMMENT ON FUNCTION weir.manage IS 'Lets a foreign table''s owner alter and maintain its Iceberg table';

CREATE FUNCTION weir.unmanage(target regclass) RETURNS void
LANGUAGE plpgsql STRICT SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM weir.require_unrestricted();
  DELETE FROM weir.managed_tables WHERE relation = target;
  IF FOUND THEN
    PERFORM weir.record('unmanage', target, NULL, NULL);
  END IF;
END
$$;
COMMENT ON FUNCTION weir.unmanage IS 'Makes ALTER FOREIGN TABLE change only the local definition again';

CREATE FUNCTION weir.forget_managed() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  dropped oid;
BEGIN
  FOR dropped IN SELECT objid FROM pg_event_trigger_dropped_objects() WHERE object_type = 'foreign table' LOOP
    DELETE FROM weir.managed_tables WHERE relation = dropped;
  END LOOP;
END
$$;

CREATE FUNCTION weir.create_source() RETURNS event_trigger
  LANGUAGE c SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'create_source_wrapper';
-- It has no search_path of its own, because it must find the table that the statement names.
CREATE FUNCTION weir.before_alter() RETURNS event_trigger
  LANGUAGE c AS 'MODULE_PATHNAME', 'before_alter_wrapper';
CREATE FUNCTION weir.after_alter() RETURNS event_trigger
  LANGUAGE c SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'after_alter_wrapper';

REVOKE ALL ON FUNCTION weir.manage, weir.unmanage, weir.forget_managed, weir.create_source, weir.before_alter,
  weir.after_alter FROM PUBLIC;
GRANT EXECUTE ON FUNCTION weir.manage, weir.unmanage TO weir_steward;

-- Triggers fire in the order of their names, so weir_follow_renames has moved the classes by then.
CREATE EVENT TRIGGER weir_source_create ON ddl_command_end
  WHEN TAG IN ('CREATE FOREIGN TABLE') EXECUTE FUNCTION weir.create_source();
CREATE EVENT TRIGGER weir_source_before_alter ON ddl_command_start
  WHEN TAG IN ('ALTER FOREIGN TABLE', 'ALTER TABLE') EXECUTE FUNCTION weir.before_alter();
CREATE EVENT TRIGGER weir_source_after_alter ON ddl_command_end
  WHEN TAG IN ('ALTER FOREIGN TABLE', 'ALTER TABLE') EXECUTE FUNCTION weir.after_alter();
CREATE EVENT TRIGGER weir_source_drop ON sql_drop EXECUTE FUNCTION weir.forget_managed();
ALTER EVENT TRIGGER weir_source_create ENABLE ALWAYS;
ALTER EVENT TRIGGER weir_source_before_alter ENABLE ALWAYS;
ALTER EVENT TRIGGER weir_source_after_alter ENABLE ALWAYS;
ALTER EVENT TRIGGER weir_source_drop ENABLE ALWAYS;


-- Schedules: statements that background workers run at cron times, each as its owner.

CREATE TABLE weir.jobs (
  name text PRIMARY KEY,
  owner regrole NOT NULL,
  cron text NOT NULL,
  time_zone text NOT NULL,
  command text NOT NULL,
  paused boolean NOT NULL DEFAULT false,
  -- weir.home() where it was made or last resumed. It runs nowhere else.
  home text NOT NULL,
  next_run_at timestamptz
);
-- A command may hold a value that only its owner may see, and this stops pg_read_all_data too.
ALTER TABLE weir.jobs ENABLE ROW LEVEL SECURITY, ALTER command SET STATISTICS 0, ALTER command SET STORAGE PLAIN;
SELECT pg_extension_config_dump('weir.jobs', 'WHERE owner IN (SELECT oid FROM pg_catalog.pg_roles)');

-- A run that is under way outlives its job, so that a new job of that name waits for it.
CREATE TABLE weir.job_runs (
  run bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  name text NOT NULL,
  owner regrole NOT NULL,
  started_at timestamptz NOT NULL DEFAULT clock_timestamp(),
  finished_at timestamptz,
  pid integer,
  backend_start timestamptz,
  sqlstate text,
  error text
);
CREATE INDEX ON weir.job_runs (name, run);
-- So may an error. Plain storage keeps both out of TOAST tables, which have no row security.
ALTER TABLE weir.job_runs ENABLE ROW LEVEL SECURITY, ALTER error SET STATISTICS 0, ALTER error SET STORAGE PLAIN;

CREATE FUNCTION weir.data_directory_mark() RETURNS text
  LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'data_directory_mark_wrapper';
CREATE FUNCTION weir.next_occurrence(cron text, time_zone text, after timestamptz) RETURNS timestamptz
  LANGUAGE c STRICT IMMUTABLE AS 'MODULE_PATHNAME', 'next_occurrence_wrapper';
CREATE FUNCTION weir.check_command(command text) RETURNS void
  LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'check_command_wrapper';
CREATE FUNCTION weir.set_alarm(at timestamptz) RETURNS void
  LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'set_alarm_wrapper';

-- Names this very database: a copy has another data directory, timeline, database or table. It
-- starts with the version of its form.
CREATE FUNCTION weir.home() RETURNS text
  LANGUAGE sql STABLE
  RETURN concat_ws(':', 1, weir.data_directory_mark(),
    CASE WHEN NOT pg_is_in_recovery() THEN left(pg_walfile_name(pg_current_wal_lsn()), 8) END,
    (SELECT oid FROM pg_database WHERE datname = current_database()), 'weir.jobs'::regclass::oid);

CREATE FUNCTION weir.run_status(run weir.job_runs) RETURNS text
  LANGUAGE sql STABLE
  RETURN CASE
    WHEN run.sqlstate IS NOT NULL THEN 'failed'
    WHEN run.finished_at IS NOT NULL THEN 'succeeded'
    WHEN run.backend_start = (SELECT a.backend_start FROM pg_stat_get_activity(run.pid) a) THEN 'running'
    ELSE 'interrupted' END;

-- Why a role cannot run a job in this database. Empty if it can.
CREATE FUNCTION weir.login_fault(role regrole) RETURNS text
  LANGUAGE sql STABLE
  RETURN coalesce((
    SELECT CASE
      WHEN NOT rolcanlogin THEN format('role "%s" is not permitted to log in', rolname)
      WHEN NOT has_database_privilege(oid, current_database(), 'CONNECT')
        THEN format('role "%s" may not connect to this database', rolname)
      ELSE '' END
    FROM pg_roles WHERE oid = role), 'the owner no longer exists');

-- Replacing a schedule does not resume it, so that a deployment script cannot wake a copy.
CREATE FUNCTION weir.put_schedule(name text, cron text, command text, owner regrole, time_zone text = 'UTC')
  RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  first_run_at timestamptz;
BEGIN
  PERFORM weir.require_unrestricted();
  PERFORM weir.require_text('the name of a schedule', name), weir.require_text('the cron pattern', cron);
  IF octet_length(command) > 5000 THEN
    RAISE program_limit_exceeded USING
      MESSAGE = 'a schedule''s command must be at most 5000 bytes long', HINT = 'Put it in a procedure.';
  END IF;
  PERFORM weir.check_command(command);
  first_run_at := weir.next_occurrence(cron, time_zone, clock_timestamp());
  IF first_run_at IS NULL THEN
    RAISE invalid_parameter_value USING MESSAGE = format('cron pattern "%s" matches no time to come', cron);
  ELSIF weir.login_fault(owner) <> '' THEN
    RAISE insufficient_privilege USING
      MESSAGE = weir.login_fault(owner), DETAIL = 'A schedule runs in a session of its owner.';
  END IF;
  INSERT INTO weir.jobs AS j VALUES (name, owner, cron, time_zone, command, false, weir.home(), first_run_at)
  ON CONFLICT ON CONSTRAINT jobs_pkey DO UPDATE
  SET (owner, cron, time_zone, command, next_run_at)
    = (excluded.owner, excluded.cron, excluded.time_zone, excluded.command, excluded.next_run_at)
  WHERE pg_has_role(excluded.owner, j.owner, 'USAGE');
  IF NOT FOUND THEN
    RAISE insufficient_privilege USING MESSAGE = format('must be owner of schedule "%s"', name);
  END IF;
  PERFORM weir.set_alarm(first_run_at);
END
$$;

CREATE FUNCTION weir.change_schedule(action text, wanted text, caller regrole) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  job weir.jobs;
BEGIN
  PERFORM weir.require_unrestricted();
  SELECT * INTO job FROM weir.jobs WHERE name = wanted FOR UPDATE;
  IF NOT FOUND THEN
    RAISE undefined_object USING MESSAGE = format('schedule "%s" does not exist', wanted);
  ELSIF NOT pg_has_role(caller, job.owner, 'USAGE') THEN
    RAISE insufficient_privilege USING MESSAGE = format('must be owner of schedule "%s"', wanted);
  ELSIF action = 'drop' THEN
    DELETE FROM weir.jobs WHERE name = wanted;
  ELSIF action = 'pause' THEN
    UPDATE weir.jobs SET paused = true WHERE name = wanted;
  ELSIF job.paused OR job.home <> weir.home() THEN
    UPDATE weir.jobs SET paused = false, home = weir.home() WHERE name = wanted;
    PERFORM weir.advance(wanted);
  END IF;
END
$$;

CREATE FUNCTION weir.advance(wanted text) RETURNS void
LANGUAGE sql BEGIN ATOMIC
  UPDATE weir.jobs SET next_run_at = weir.next_occurrence(cron, time_zone, clock_timestamp()) WHERE name = wanted
  RETURNING weir.set_alarm(next_run_at);
END;

CREATE FUNCTION weir.forget_runs() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  DELETE FROM weir.job_runs r WHERE name = old.name AND weir.run_status(r) <> 'running';
  RETURN NULL;
END
$$;
CREATE TRIGGER forget_runs AFTER DELETE ON weir.jobs FOR EACH ROW EXECUTE FUNCTION weir.forget_runs();

-- A NULL owner stands for all. The rows stay locked.
CREATE FUNCTION weir.due_jobs(role regrole, most integer) RETURNS SETOF weir.jobs
LANGUAGE sql BEGIN ATOMIC
  SELECT * FROM weir.jobs
  WHERE coalesce(owner = role, true) AND NOT paused AND home = weir.home() AND next_run_at <= clock_timestamp()
  ORDER BY next_run_at LIMIT most FOR UPDATE SKIP LOCKED;
END;

-- Call with the job's row locked.
CREATE FUNCTION weir.is_running(wanted text) RETURNS boolean
LANGUAGE sql BEGIN ATOMIC
  SELECT pg_stat_clear_snapshot();
  SELECT EXISTS (SELECT FROM weir.job_runs r WHERE name = wanted AND weir.run_status(r) = 'running');
END;

CREATE FUNCTION weir.start_run(job weir.jobs) RETURNS bigint
LANGUAGE sql BEGIN ATOMIC
  DELETE FROM weir.job_runs
  WHERE run IN (SELECT r.run FROM weir.job_runs r WHERE r.name = job.name ORDER BY r.run DESC OFFSET 99);
  INSERT INTO weir.job_runs (name, owner, pid, backend_start)
  SELECT job.name, job.owner, a.pid, a.backend_start FROM pg_stat_get_activity(pg_backend_pid()) a RETURNING run;
END;

CREATE FUNCTION weir.finish_job(finished bigint, state text, message text) RETURNS void
LANGUAGE sql BEGIN ATOMIC
  UPDATE weir.job_runs SET finished_at = clock_timestamp(), sqlstate = state, error = left(message, 1500)
  WHERE run = finished;
END;

-- Gives the owner of each job that needs a worker. The job stays due until a worker claims it.
CREATE FUNCTION weir.dispatch(retry_s integer) RETURNS SETOF regrole
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = '1s' AS $$
DECLARE
  job weir.jobs;
  began timestamptz := clock_timestamp();
BEGIN
  FOR job IN SELECT * FROM weir.due_jobs(NULL, NULL) LOOP
    IF weir.is_running(job.name) THEN
      PERFORM weir.advance(job.name);
    ELSIF weir.login_fault(job.owner) <> '' THEN
      PERFORM weir.finish_job(weir.start_run(job), '28000', weir.login_fault(job.owner)), weir.advance(job.name);
    ELSE
      RETURN NEXT job.owner;
    END IF;
  END LOOP;
  IF EXISTS (SELECT FROM weir.jobs WHERE NOT paused AND home <> weir.home()) THEN
    RAISE WARNING USING
      MESSAGE = format('database "%s" has schedules that are paused after a restore or copy', current_database()),
      HINT = 'If it has taken the place of the original, run SELECT weir.resume_schedules().';
  END IF;
  PERFORM weir.set_alarm(min(CASE WHEN next_run_at <= began THEN began + make_interval(secs => retry_s) ELSE next_run_at END))
  FROM weir.jobs WHERE NOT paused AND home = weir.home();
END
$$;

-- Called by a job's worker, whose process then stands for the run.
CREATE FUNCTION weir.claim_job(role regrole) RETURNS TABLE (run bigint, name text, command text)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  job weir.jobs;
BEGIN
  SELECT * INTO job FROM weir.due_jobs(role, 1);
  IF FOUND THEN
    PERFORM weir.advance(job.name);
    IF NOT weir.is_running(job.name) THEN
      RETURN QUERY SELECT weir.start_run(job), job.name, job.command;
    END IF;
  END IF;
END
$$;

CREATE FUNCTION weir.schedule(name text, cron text, command text, time_zone text = 'UTC') RETURNS void
  LANGUAGE c SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'create_schedule_wrapper';
COMMENT ON FUNCTION weir.schedule IS 'Runs a statement at cron times, as the current user';
CREATE FUNCTION weir.unschedule(name text) RETURNS void
  LANGUAGE c SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'drop_schedule_wrapper';
CREATE FUNCTION weir.pause_schedule(name text) RETURNS void
  LANGUAGE c SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'pause_schedule_wrapper';
CREATE FUNCTION weir.resume_schedule(name text) RETURNS void
  LANGUAGE c SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'resume_schedule_wrapper';
CREATE FUNCTION weir.resume_schedules() RETURNS bigint
  LANGUAGE c SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'resume_schedules_wrapper';
COMMENT ON FUNCTION weir.resume_schedules IS 'Resumes your schedules that a restore or copy has paused';

CREATE VIEW weir.schedule_runs WITH (security_barrier) AS
  SELECT name, started_at, finished_at, weir.run_status(r) AS status, sqlstate, error, pid
  FROM weir.job_runs r WHERE pg_has_role(owner, 'USAGE');

CREATE VIEW weir.schedules WITH (security_barrier) AS
  SELECT j.name, owner, cron, time_zone, command,
         CASE WHEN last.status = 'running' THEN 'running'
              WHEN paused THEN 'paused'
              WHEN home <> weir.home() THEN 'paused after a restore or copy'
              ELSE 'waiting' END AS state,
         CASE WHEN NOT paused AND home = weir.home() THEN next_run_at END AS next_run_at,
         last.started_at AS last_started_at, last.finished_at AS last_finished_at, last.status AS last_status,
         last.error AS last_error
  FROM weir.jobs j
  LEFT JOIN LATERAL (SELECT * FROM weir.schedule_runs r WHERE r.name = j.name ORDER BY started_at DESC LIMIT 1) last ON true
  WHERE pg_has_role(owner, 'USAGE');

REVOKE ALL ON FUNCTION weir.next_occurrence, weir.check_command, weir.set_alarm, weir.login_fault, weir.put_schedule,
  weir.change_schedule, weir.advance, weir.forget_runs, weir.due_jobs, weir.is_running, weir.start_run, weir.finish_job,
  weir.dispatch, weir.claim_job, weir.schedule FROM PUBLIC;
GRANT EXECUTE ON FUNCTION weir.schedule TO weir_steward;
GRANT SELECT ON weir.schedules, weir.schedule_runs TO PUBLIC;


-- Keeping Iceberg tables healthy. A procedure with a search_path of its own could not commit, and
-- these look up no name under the caller's. Each checks its caller's privileges itself.

CREATE PROCEDURE weir.compact(target regclass, all_files boolean = false)
  LANGUAGE c AS 'MODULE_PATHNAME', 'compact_table_wrapper';
COMMENT ON PROCEDURE weir.compact IS 'Merges small files and manifests, applies deletes, and restores the layout';

CREATE PROCEDURE weir.expire_snapshots(target regclass, older_than interval, retain_last integer = 1)
  LANGUAGE c AS 'MODULE_PATHNAME', 'expire_snapshots_wrapper';
COMMENT ON PROCEDURE weir.expire_snapshots IS 'Removes old snapshots, and deletes the files that only they need';

CREATE PROCEDURE weir.remove_orphans(target regclass, older_than interval = '3 days', dry_run boolean = false)
  LANGUAGE c AS 'MODULE_PATHNAME', 'remove_orphans_wrapper';
COMMENT ON PROCEDURE weir.remove_orphans IS 'Deletes old files in a table''s directories that no snapshot needs';

CREATE FUNCTION weir.list_maintenance()
  RETURNS TABLE (pid integer, relation regclass, operation text, phase text, done bigint, total bigint)
  LANGUAGE c SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'list_maintenance_wrapper';
CREATE VIEW weir.maintenance_progress AS SELECT * FROM weir.list_maintenance();
GRANT SELECT ON weir.maintenance_progress TO PUBLIC;


-- Plain views over foreign tables, for tools that list only tables and views.
--
-- A view gives nothing of its own: it reads as its invoker, so the table's privileges and policy
-- decide. Event triggers keep each view the same as its table, and out of the way of the table's DDL.

-- By name, since pg_upgrade refuses a regnamespace.
CREATE TABLE weir.view_schemas (
  table_schema name PRIMARY KEY,
  view_schema name NOT NULL UNIQUE
);
SELECT pg_extension_config_dump('weir.view_schemas', '');
GRANT SELECT ON weir.view_schemas TO PUBLIC;

-- Postgres asks for USAGE on a schema only where a statement names it, which a view's reader does not.
CREATE FUNCTION weir.require_usage(target regclass) RETURNS boolean
LANGUAGE plpgsql STABLE STRICT PARALLEL SAFE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  home regnamespace := (SELECT relnamespace FROM pg_class WHERE oid = target);
BEGIN
  IF has_schema_privilege(home, 'USAGE') IS NOT TRUE THEN
    RAISE insufficient_privilege USING MESSAGE = format('permission denied for schema %s', home);
  END IF;
  RETURN true;
END
$$;

-- A plain view is known by its schema and by its call of weir.require_usage.
CREATE VIEW weir.plain_views AS
  SELECT DISTINCT reads.refobjid AS relation, v.oid AS view, s.table_schema, EXISTS (
           SELECT FROM pg_depend
           WHERE (refclassid, refobjid) IN (('pg_class'::regclass, v.oid), ('pg_type'::regclass, v.reltype))
             AND deptype = 'n' AND (classid, objid) <> (r.tableoid, r.oid)) AS is_used
  FROM pg_depend reads
  JOIN pg_rewrite r ON (r.tableoid, r.oid) = (reads.classid, reads.objid)
  JOIN pg_class v ON v.oid = r.ev_class AND v.oid <> reads.refobjid
  JOIN pg_namespace n ON n.oid = v.relnamespace
  JOIN weir.view_schemas s ON s.view_schema = n.nspname
  WHERE reads.refclassid = 'pg_class'::regclass AND EXISTS (
    SELECT FROM pg_depend
    WHERE (classid, objid, refclassid, refobjid) = (r.tableoid, r.oid, 'pg_proc'::regclass, 'weir.require_usage'::regproc));

-- With no `only_attnum`, the table's comment and every column's. 0 is the table's.
CREATE FUNCTION weir.copy_comments(target oid, view regclass, only_attnum integer DEFAULT NULL) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  statement text;
BEGIN
  FOR statement IN
    SELECT format('COMMENT ON %s IS %L', object, col_description(target, own))
    FROM (SELECT 0, 0, format('VIEW %s', view)
          UNION ALL
          SELECT t.attnum, v.attnum, format('COLUMN %s.%I', view, attname) FROM pg_attribute t JOIN pg_attribute v USING (attname)
          WHERE (t.attrelid, v.attrelid) = (target, view)) AS objects (own, shown, object)
    WHERE own = coalesce(only_attnum, own) AND col_description(target, own) IS DISTINCT FROM col_description(view, shown)
  LOOP
    EXECUTE statement;
  END LOOP;
END
$$;

-- Makes, mends, moves or drops the view of one table.
CREATE FUNCTION weir.follow_table(target oid) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  shown regclass := (SELECT view FROM weir.plain_views WHERE relation = target);
  names name[] := ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = target AND attnum > 0 AND NOT attisdropped ORDER BY attnum);
  wanted record;
  statement text;
BEGIN
  SELECT s.view_schema, c.relname, format('%I.%I', s.view_schema, c.relname) AS label INTO wanted
  FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace JOIN weir.view_schemas s ON s.table_schema = n.nspname
  WHERE c.oid = target AND target IN (TABLE weir.foreign_tables);
  IF NOT FOUND THEN
    IF shown IS NOT NULL THEN
      EXECUTE format('DROP VIEW %s', shown);
    END IF;
    RETURN;
  END IF;
  -- Under REPEATABLE READ, these queries miss what others have since done to the table.
  IF ARRAY(SELECT format('%s.%I', relnamespace::regnamespace, relname) FROM pg_class WHERE oid = target) <> ARRAY[target::regclass::text] THEN
    RAISE serialization_failure USING MESSAGE = format('could not serialize access due to a concurrent change of %s', target::regclass);
  END IF;
  IF shown::text <> wanted.label THEN
    EXECUTE format('ALTER VIEW %s SET SCHEMA %I', shown, wanted.view_schema);
  END IF;
  IF shown::text <> wanted.label THEN
    EXECUTE format('ALTER VIEW %s RENAME TO %I', shown, wanted.relname);
  END IF;
  -- No column is dropped while the view stands, so the two agree by position.
  FOR statement IN
    SELECT format('ALTER VIEW %s RENAME COLUMN %I TO %I', shown, attname, names[attnum])
    FROM pg_attribute WHERE attrelid = shown AND attname <> names[attnum]
  LOOP
    EXECUTE statement;
  END LOOP;
  IF (SELECT relnatts FROM pg_class WHERE oid = shown) IS DISTINCT FROM cardinality(names) THEN
    EXECUTE format(
      'CREATE %1$s VIEW %2$s WITH (security_invoker) AS SELECT * FROM %3$s WHERE weir.require_usage(%3$L);
       GRANT SELECT ON %2$s TO PUBLIC', CASE WHEN shown IS NOT NULL THEN 'OR REPLACE' END, wanted.label, target::regclass);
    PERFORM weir.copy_comments(target, wanted.label::regclass);
  END IF;
END
$$;

-- Runs before a statement of `caller` changes a table. A view that others use stays, so that Postgres
-- names them, or drops them under CASCADE.
CREATE FUNCTION weir.make_way(target oid, caller oid, removes boolean) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  member oid;
  shown weir.plain_views;
BEGIN
  -- Postgres is about to refuse any other role, which must not hold up the view's readers.
  IF NOT EXISTS (TABLE weir.view_schemas) OR NOT EXISTS (
    SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.oid = target AND (pg_has_role(caller, relowner, 'USAGE') OR pg_has_role(caller, nspowner, 'USAGE'))
  ) THEN
    RETURN;
  END IF;
  FOR member IN SELECT weir.family(target) LOOP
    SELECT * INTO shown FROM weir.plain_views WHERE relation = member;
    CONTINUE WHEN NOT FOUND;
    EXECUTE format(CASE WHEN removes AND NOT shown.is_used THEN 'DROP VIEW %s' ELSE 'LOCK TABLE %s' END, shown.view::regclass);
  END LOOP;
END
$$;

CREATE FUNCTION weir.rename_view_schema(old_name name, new_name name) RETURNS void
LANGUAGE sql BEGIN ATOMIC
  UPDATE weir.view_schemas SET table_schema = new_name WHERE table_schema = old_name;
  UPDATE weir.view_schemas SET view_schema = new_name WHERE view_schema = old_name;
END;

CREATE FUNCTION weir.after_viewed_change() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  changed record;
BEGIN
  IF NOT EXISTS (TABLE weir.view_schemas) THEN
    RETURN;
  ELSIF TG_EVENT = 'sql_drop' THEN
    FOR changed IN
      DELETE FROM weir.view_schemas USING pg_event_trigger_dropped_objects()
      WHERE object_type = 'schema' AND object_name IN (table_schema, view_schema) RETURNING view_schema
    LOOP
      BEGIN
        EXECUTE format('DROP SCHEMA %I', changed.view_schema);
      EXCEPTION WHEN dependent_objects_still_exist OR invalid_schema_name THEN
      END;
    END LOOP;
    RETURN;
  END IF;
  FOR changed IN
    SELECT DISTINCT objid, objsubid FROM pg_event_trigger_ddl_commands() WHERE object_type ~ '^(foreign )?table( column)?$'
  LOOP
    IF TG_TAG = 'COMMENT' THEN
      PERFORM weir.copy_comments(relation, view, changed.objsubid) FROM weir.plain_views WHERE relation = changed.objid;
    ELSE
      PERFORM weir.follow_table(member) FROM weir.family(changed.objid) AS member WHERE member IN (TABLE weir.foreign_tables);
    END IF;
  END LOOP;
END
$$;

CREATE FUNCTION weir.create_views(target regnamespace, view_schema text DEFAULT NULL) RETURNS regnamespace
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  own_name name := (SELECT nspname FROM pg_namespace WHERE oid = target);
  present name := (SELECT s.view_schema FROM weir.view_schemas s WHERE table_schema = own_name);
  wanted text := coalesce(view_schema, present, own_name || '_views');
BEGIN
  PERFORM weir.require_unrestricted();
  IF own_name IS NULL THEN
    RAISE invalid_schema_name USING MESSAGE = 'weir.create_views needs the schema of the foreign tables';
  ELSIF wanted = '' OR wanted <> wanted::name::text THEN
    RAISE invalid_name USING
      MESSAGE = format('"%s" cannot be the name of a schema', wanted), HINT = 'Give a view_schema of 1 to 63 bytes.';
  ELSIF present <> wanted THEN
    RAISE duplicate_object USING MESSAGE = format('schema %s already has its views in %I', target, present);
  ELSIF present IS NULL THEN
    IF NOT has_database_privilege(weir.actor(), current_database(), 'CREATE') THEN
      RAISE insufficient_privilege USING
        MESSAGE = format('permission denied for database %s', current_database()), DETAIL = 'The views need a new schema.';
    END IF;
    EXECUTE format('CREATE SCHEMA %1$I; GRANT USAGE ON SCHEMA %1$I TO PUBLIC', wanted);
    INSERT INTO weir.view_schemas VALUES (own_name, wanted);
  END IF;
  PERFORM weir.follow_table(oid) FROM pg_class WHERE relnamespace = target AND relkind = 'f';
  RETURN quote_ident(wanted)::regnamespace;
END
$$;
COMMENT ON FUNCTION weir.create_views IS 'Makes a schema with a plain view of each foreign table, for tools that miss those';

CREATE FUNCTION weir.drop_views(target regnamespace) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  own_name name := (SELECT nspname FROM pg_namespace WHERE oid = target);
  present name := (SELECT view_schema FROM weir.view_schemas WHERE table_schema = own_name);
BEGIN
  PERFORM weir.require_unrestricted();
  IF present IS NULL THEN
    RAISE undefined_object USING
      MESSAGE = format('schema %s has no plain views', target), HINT = 'Name the schema of the foreign tables.';
  END IF;
  EXECUTE concat((SELECT 'DROP VIEW ' || string_agg(view::regclass::text, ', ') || ';' FROM weir.plain_views WHERE table_schema = own_name),
                 format('DROP SCHEMA %I', present));
  DELETE FROM weir.view_schemas WHERE table_schema = own_name;
END
$$;
COMMENT ON FUNCTION weir.drop_views IS 'Drops what weir.create_views made for a schema';

-- It has no search_path of its own, because it must find the tables that the statement names.
CREATE FUNCTION weir.before_viewed_change() RETURNS event_trigger
  LANGUAGE c AS 'MODULE_PATHNAME', 'before_viewed_change_wrapper';

REVOKE ALL ON FUNCTION weir.copy_comments, weir.follow_table, weir.make_way, weir.rename_view_schema,
  weir.before_viewed_change, weir.after_viewed_change, weir.create_views, weir.drop_views FROM PUBLIC;
GRANT EXECUTE ON FUNCTION weir.create_views, weir.drop_views TO weir_steward;

-- Triggers fire in the order of their names, so a view is locked before weir_source_before_alter locks its table.
CREATE EVENT TRIGGER weir_plain_views_before ON ddl_command_start
  WHEN TAG IN ('ALTER FOREIGN TABLE', 'ALTER TABLE', 'DROP FOREIGN TABLE', 'DROP TABLE', 'ALTER SCHEMA')
  EXECUTE FUNCTION weir.before_viewed_change();
-- And it is made once the weir_source triggers have given the table its final columns.
CREATE EVENT TRIGGER weir_views_after ON ddl_command_end
  WHEN TAG IN ('CREATE FOREIGN TABLE', 'IMPORT FOREIGN SCHEMA', 'ALTER FOREIGN TABLE', 'ALTER TABLE', 'COMMENT')
  EXECUTE FUNCTION weir.after_viewed_change();
CREATE EVENT TRIGGER weir_views_drop ON sql_drop EXECUTE FUNCTION weir.after_viewed_change();


-- Models: queries whose results are kept in Iceberg tables. This file holds what is stored of them.
--
-- A model belongs to the owner of its foreign table, so it follows ALTER ? OWNER and REASSIGN OWNED.

CREATE TABLE weir.model_definitions (
  target regclass PRIMARY KEY,
  name text NOT NULL UNIQUE,
  version integer NOT NULL DEFAULT 1 CHECK (version = 1),
  -- The keys of weir.define_models. The mode 'age' is for a table that only has tiers.
  definition jsonb NOT NULL,
  search_path text NOT NULL,
  time_zone text NOT NULL,
  deparsed text,
  -- Postgres's major version, and a hash of the views that the query reads as that version prints them.
  views text,
  -- The Iceberg table's UUID. A run touches no other, whatever the foreign table's options say.
  identity text,
  -- Whose reading the rows come from. A later owner may not see them without a steward's consent.
  filled_by regrole NOT NULL,
  -- The target has gained data that its last scan for personal data did not see.
  needs_scan boolean NOT NULL DEFAULT true,
  -- The snapshot's progress, as refined by later runs that wrote nothing. Losing it only costs time.
  checked jsonb,
  succeeded_at timestamptz,
  changed_at timestamptz,
  failing boolean NOT NULL DEFAULT false
);

CREATE TABLE weir.model_inputs (
  target regclass NOT NULL,
  target_column text,
  source regclass NOT NULL,
  source_column text,
  kind text NOT NULL CHECK (kind IN ('reads', 'declared', 'copied', 'derived', 'counted'))
);
CREATE INDEX ON weir.model_inputs (target);
CREATE INDEX ON weir.model_inputs (source);

CREATE SEQUENCE weir.run_ids;
CREATE TABLE weir.model_runs (
  run_id bigint NOT NULL,
  target regclass NOT NULL,
  step integer NOT NULL,
  steps integer NOT NULL,
  state text NOT NULL CHECK (state IN ('running', 'succeeded', 'skipped', 'failed', 'blocked', 'interrupted')),
  outcome text,
  rows bigint,
  attempts integer NOT NULL DEFAULT 0,
  started_at timestamptz NOT NULL DEFAULT clock_timestamp(),
  finished_at timestamptz,
  pid integer NOT NULL DEFAULT pg_backend_pid(),
  -- The last attempt's error, as weir.raise_failure takes it.
  failure jsonb,
  PRIMARY KEY (target, run_id)
);
CREATE INDEX ON weir.model_runs (run_id);

-- Queries, cursors and errors hold values, so these are kept from pg_read_all_data too, and out of
-- TOAST tables, which have no row security, as far as a page allows.
ALTER TABLE weir.model_definitions ENABLE ROW LEVEL SECURITY, ALTER definition SET STATISTICS 0,
  ALTER deparsed SET STATISTICS 0, ALTER checked SET STATISTICS 0,
  ALTER definition SET STORAGE MAIN, ALTER deparsed SET STORAGE MAIN, ALTER checked SET STORAGE MAIN;
ALTER TABLE weir.model_runs ENABLE ROW LEVEL SECURITY, ALTER outcome SET STATISTICS 0, ALTER failure SET STATISTICS 0,
  ALTER outcome SET STORAGE PLAIN, ALTER failure SET STORAGE PLAIN;

SELECT pg_extension_config_dump('weir.model_definitions', 'WHERE target IN (SELECT oid FROM pg_catalog.pg_class)');
SELECT pg_extension_config_dump('weir.model_inputs',
  'WHERE target IN (SELECT oid FROM pg_catalog.pg_class) AND source IN (SELECT oid FROM pg_catalog.pg_class)');

CREATE VIEW weir.lineage AS TABLE weir.model_inputs;
COMMENT ON VIEW weir.lineage IS 'The tables and columns that each model is built from';

CREATE VIEW weir.models WITH (security_barrier) AS
  SELECT m.name, m.target, c.relowner::regrole AS owner, m.definition ->> 'mode' AS mode,
         m.definition ->> 'query' AS query, m.definition ->> 'schedule' AS schedule,
         m.definition ->> 'description' AS description, m.definition, m.succeeded_at, m.changed_at, m.failing
  FROM weir.model_definitions m JOIN pg_class c ON c.oid = m.target
  WHERE pg_has_role(c.relowner, 'USAGE') OR pg_has_role('weir_steward', 'USAGE');
COMMENT ON VIEW weir.models IS 'Your models. Stewards see all';

-- A run holds its model's lock from before its row is written until it ends, and reports each step
-- as its session's activity.
CREATE VIEW weir.runs WITH (security_barrier) AS
  SELECT r.run_id, m.name AS model,
         CASE WHEN r.state = 'running' AND NOT live THEN 'interrupted' ELSE r.state END AS state,
         CASE WHEN live THEN concat_ws(': ', format('model %s of %s', r.step, r.steps),
                (SELECT substring(a.query FROM '\) -- ([^)]*)$') FROM pg_stat_get_activity(r.pid) a))
              ELSE r.outcome END AS progress,
         r.rows, r.started_at, r.finished_at,
         coalesce(r.finished_at, CASE WHEN live THEN clock_timestamp() END) - r.started_at AS duration,
         r.attempts, r.failure ->> 'message' AS error, r.failure ->> 'sqlstate' AS sqlstate,
         r.failure ->> 'detail' AS detail, r.failure ->> 'hint' AS hint, r.pid
  FROM weir.model_runs r JOIN weir.model_definitions m USING (target) JOIN pg_class c ON c.oid = r.target,
  LATERAL (SELECT r.state = 'running' AND (r.pid, r.target::oid) IN (
    SELECT pid, objid FROM pg_locks
    WHERE locktype = 'object' AND classid = 'weir.model_definitions'::regclass AND granted)) AS run (live)
  WHERE pg_has_role(c.relowner, 'USAGE');
COMMENT ON VIEW weir.runs IS 'The last 1,000 runs of each of your models';

GRANT SELECT ON weir.lineage, weir.models, weir.runs TO PUBLIC;

CREATE FUNCTION weir.forget_models() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  dropped oid;
  model text;
BEGIN
  FOR dropped IN
    SELECT objid FROM pg_event_trigger_dropped_objects()
    WHERE classid = 'pg_class'::regclass AND objsubid = 0 AND NOT is_temporary AND object_type ~ 'table|view'
  LOOP
    DELETE FROM weir.model_inputs WHERE target = dropped OR source = dropped;
    DELETE FROM weir.model_definitions WHERE target = dropped RETURNING name INTO model;
    IF FOUND THEN
      DELETE FROM weir.model_runs WHERE target = dropped;
      DELETE FROM weir.jobs WHERE name = 'model ' || model;
    END IF;
  END LOOP;
END
$$;
CREATE EVENT TRIGGER weir_forget_models ON sql_drop EXECUTE FUNCTION weir.forget_models();
REVOKE ALL ON FUNCTION weir.forget_models FROM PUBLIC;


-- A model's query: how it is run as its owner, what it is built from, and what that means for the
-- review of its target. Only weir.raise_failure and weir.refuse_rounding are for users to reach.

-- `session` is what weir.model_session gives. The result is {"count": n, "rows": [[text, ?], ?]}.
CREATE FUNCTION weir.execute_as(session jsonb, statement text) RETURNS jsonb
  LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'execute_as_wrapper';
CREATE FUNCTION weir.analyse_query(session jsonb, query text) RETURNS jsonb
  LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'analyse_query_wrapper';
-- Each name as [schema or null, table], before any is looked up.
CREATE FUNCTION weir.tables_named(query text) RETURNS jsonb
  LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'tables_named_wrapper';
-- Where in its query one of those two last failed.
CREATE FUNCTION weir.error_position() RETURNS integer
  LANGUAGE c AS 'MODULE_PATHNAME', 'error_position_wrapper';
-- NULL if the Iceberg table does not exist.
CREATE FUNCTION weir.table_state(target regclass) RETURNS jsonb
  LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'table_state_wrapper';
CREATE FUNCTION weir.lock_model(target regclass) RETURNS void
  LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'lock_model_wrapper';

-- An error that passes through Rust keeps only its code and texts, so one with fields travels as data.
CREATE FUNCTION weir.raise_failure(outcome jsonb) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  code text := outcome ->> 'sqlstate';
  cause text := outcome ->> 'message';
  details text := nullif(outcome ->> 'detail', '');
  advice text := nullif(outcome ->> 'hint', '');
  model text := coalesce(outcome ->> 'model', '');
  key text := coalesce(outcome ->> 'key', '');
  place text := coalesce(outcome ->> 'position', '');
BEGIN
  IF code IS NULL THEN
    RETURN outcome;
  ELSIF model <> '' THEN
    cause := format('model "%s": %s', model, cause);
  END IF;
  IF details IS NULL AND advice IS NULL THEN
    RAISE USING ERRCODE = code, MESSAGE = cause, TABLE = model, COLUMN = key, CONSTRAINT = place;
  ELSIF details IS NULL THEN
    RAISE USING ERRCODE = code, MESSAGE = cause, HINT = advice, TABLE = model, COLUMN = key, CONSTRAINT = place;
  ELSIF advice IS NULL THEN
    RAISE USING ERRCODE = code, MESSAGE = cause, DETAIL = details, TABLE = model, COLUMN = key, CONSTRAINT = place;
  END IF;
  RAISE USING ERRCODE = code, MESSAGE = cause, DETAIL = details, HINT = advice,
    TABLE = model, COLUMN = key, CONSTRAINT = place;
END
$$;

CREATE FUNCTION weir.refuse_rounding(value numeric, column_name text, digits integer, scale integer) RETURNS numeric
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RAISE numeric_value_out_of_range USING
    MESSAGE = format('a value of column "%s" does not fit numeric(%s,%s), as which it is stored', column_name, digits, scale),
    DETAIL = format('That type holds %s digits before the point and %s after it, and no NaN or infinity.', digits - scale, scale),
    HINT = 'Round it in the query, as in round(x, 6), or cast it to numeric(p, s).';
END
$$;

-- SQL that casts a column to a numeric(p,s), and fails where a plain cast would round.
CREATE FUNCTION weir.exact_cast(name text, type text) RETURNS text
  LANGUAGE sql STABLE
  RETURN (SELECT format('(CASE WHEN %1$I <> round(%1$I, %4$s) OR abs(%1$I) >= 1e%5$s'
                        ' THEN weir.refuse_rounding(%1$I, %1$L, %3$s, %4$s) ELSE %1$I END)::%2$s',
                        name, type, size[1], size[2], size[1]::integer - size[2]::integer)
          FROM regexp_match(type, '([0-9]+),([0-9]+)') AS size);

CREATE FUNCTION weir.texts(list jsonb) RETURNS text[]
  LANGUAGE sql IMMUTABLE
  RETURN ARRAY(SELECT jsonb_array_elements_text(list));

-- Each name in a pattern of format(), joined.
CREATE FUNCTION weir.joined(names text[], pattern text = '%I', separator text = ', ') RETURNS text
  LANGUAGE sql STABLE
  RETURN (SELECT string_agg(format(pattern, name), separator ORDER BY n) FROM unnest(names) WITH ORDINALITY AS each (name, n));

CREATE FUNCTION weir.owner_of(relation regclass) RETURNS regrole
  LANGUAGE sql STABLE
  RETURN (SELECT relowner FROM pg_class WHERE oid = relation);

-- Who a model's statements run as, and under what. `open` lists the tables that need no review.
CREATE FUNCTION weir.model_session(owner regrole, model weir.model_definitions) RETURNS jsonb
  LANGUAGE sql STABLE
  RETURN jsonb_build_object(
    'owner', owner::oid::bigint, 'search_path', model.search_path, 'time_zone', model.time_zone,
    'allow_masked', model.definition @> '{"allow_masked": true}',
    'allow_filtered', model.definition @> '{"allow_filtered": true}', 'row_security', true, 'open', '[]'::jsonb);

-- `type` is the one that the column is stored with. src/pg/models/analysis.rs describes the rest.
CREATE TYPE weir.model_column AS (
  name text, type text, needs_cast boolean, may_round boolean, is_one boolean, spans_rows boolean,
  is_arbitrary boolean, sources jsonb
);

CREATE FUNCTION weir.columns_of(analysis jsonb) RETURNS SETOF weir.model_column
  LANGUAGE sql STABLE
  BEGIN ATOMIC SELECT * FROM jsonb_populate_recordset(NULL::weir.model_column, analysis -> 'columns'); END;

-- A table, and the partitions and children that a query on it reads too.
CREATE FUNCTION weir.family(parent oid) RETURNS SETOF regclass
LANGUAGE sql STABLE BEGIN ATOMIC
  WITH RECURSIVE family (relation) AS (
    SELECT parent UNION SELECT inhrelid FROM pg_inherits JOIN family ON inhparent = relation)
  SELECT relation::regclass FROM family;
END;

CREATE FUNCTION weir.inputs_of(analysis jsonb)
  RETURNS TABLE (target_column text, source regclass, source_column text, kind text, is_masked boolean)
LANGUAGE sql STABLE BEGIN ATOMIC
  SELECT NULL, f, NULL, 'reads', false
  FROM jsonb_to_recordset(analysis -> 'relations') AS r (relation oid), weir.family(r.relation) f
  WHERE (SELECT relnamespace FROM pg_class WHERE oid = f) <> 'weir'::regnamespace
  UNION
  SELECT c.name, f, s.name, s.kind, s.is_masked
  FROM weir.columns_of(analysis) c,
       jsonb_to_recordset(c.sources) AS s (relation oid, name text, kind text, is_masked boolean),
       weir.family(s.relation) f;
END;

-- The classes of the columns that each of a query's is made from. A partition has its parents' too.
CREATE FUNCTION weir.input_classes(analysis jsonb)
  RETURNS TABLE (target_column text, kind text, is_masked boolean, classified weir.classification)
LANGUAGE sql STABLE BEGIN ATOMIC
  WITH RECURSIVE inputs AS (
    SELECT * FROM weir.inputs_of(analysis) i WHERE i.target_column IS NOT NULL
    UNION
    SELECT i.target_column, inhparent::regclass, i.source_column, i.kind, i.is_masked FROM inputs i JOIN pg_inherits ON inhrelid = i.source)
  SELECT i.target_column, i.kind, i.is_masked, c
  FROM inputs i JOIN weir.classification c ON (c.relation, c.attname) = (i.source, i.source_column);
END;

-- `needs` maps each name to the names that come before it. Names that it does not map are ignored.
CREATE FUNCTION weir.build_order(needs jsonb) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  ordered text[] := '{}';
  ready text[];
  circle text[];
  following text;
BEGIN
  LOOP
    ready := ARRAY(SELECT key FROM jsonb_each(needs) WHERE NOT needs ?| weir.texts(value) ORDER BY key);
    EXIT WHEN ready = '{}';
    ordered := ordered || ready;
    needs := needs - ready;
  END LOOP;
  following := (SELECT min(key) FROM jsonb_each(needs));
  IF following IS NULL THEN
    RETURN ordered;
  END IF;
  WHILE array_position(circle, following) IS NULL LOOP
    circle := circle || following;
    following := (SELECT min(name) FROM unnest(weir.texts(needs -> following)) AS name WHERE needs ? name);
  END LOOP;
  RAISE invalid_recursion USING
    MESSAGE = format('model "%s": it depends on itself', following), TABLE = following,
    DETAIL = format('The cycle is %s.', array_to_string(circle[array_position(circle, following):] || following, ' -> '));
END
$$;

-- How much a mask hides.
CREATE FUNCTION weir.strength(mask text) RETURNS integer
  LANGUAGE sql IMMUTABLE
  RETURN CASE mask WHEN 'none' THEN 0 WHEN 'hash' THEN 1 WHEN 'partial' THEN 2 WHEN 'truncate' THEN 2 ELSE 3 END;

-- Gives each column the strongest class of those it is made from. Like a scan, it can close a column
-- and never opens one. A steward's decision stands, unless the column is among those `remade`.
CREATE FUNCTION weir.inherit_classes(model regclass, analysis jsonb, remade text[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  heir record;
BEGIN
  FOR heir IN
    SELECT i.* FROM (
      SELECT DISTINCT ON (i.target_column) i.target_column, c.class, c.mask, c.scopes_rows,
             format('inherited from %s.%s', c.relation, c.column_name) AS evidence
      FROM weir.input_classes(analysis) i, LATERAL (SELECT (i.classified).*) AS c
      WHERE c.class <> 'none' AND i.kind <> 'counted' AND (i.kind = 'copied' OR NOT c.scopes_rows)
        AND (NOT i.is_masked OR c.scopes_rows OR EXISTS (
          SELECT FROM weir.classification n WHERE (n.relation, n.attname) = (c.relation, c.attname) AND n.path <> '{}'))
      ORDER BY i.target_column, weir.strength(c.mask) DESC, c.scopes_rows DESC, c.class, evidence) i
    LEFT JOIN weir.classification own ON (own.relation, own.attname, own.path) = (model, i.target_column, '{}')
    WHERE own.class IS NULL
       OR (NOT own.explicit OR own.evidence LIKE 'inherited from %' OR i.target_column = ANY (remade))
          AND (weir.strength(i.mask), i.scopes_rows, own.class = 'none') > (weir.strength(own.mask), own.scopes_rows, false)
  LOOP
    PERFORM weir.begin_change(model);
    INSERT INTO weir.classification AS c (relation, attname, class, mask, scopes_rows, explicit, confidence, evidence)
    VALUES (model, heir.target_column, heir.class, heir.mask, heir.scopes_rows, true, 1, heir.evidence)
    ON CONFLICT (relation, attname, path) DO UPDATE
    SET class = excluded.class, explicit = true, confidence = 1, evidence = excluded.evidence, scanned_at = clock_timestamp(),
        status = CASE c.status WHEN 'denied' THEN c.status ELSE 'pending' END;
    PERFORM weir.recount(model);
    PERFORM weir.record('inherit class', model, heir.target_column, format('class %s, %s', heir.class, heir.evidence));
  END LOOP;
END
$$;

-- Records the lineage, and closes each approved column that no longer holds what was approved.
CREATE FUNCTION weir.follow_inputs(model weir.model_definitions, analysis jsonb, is_new_query boolean) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET TimeZone = 'UTC' AS $$
DECLARE
  inputs weir.model_inputs[] := ARRAY(
    SELECT (model.target, target_column, source, source_column, kind)::weir.model_inputs FROM weir.inputs_of(analysis)
    UNION
    SELECT (model.target, NULL, to_regclass(name), NULL, 'declared')::weir.model_inputs
    FROM unnest(weir.texts(model.definition -> 'depends_on')) AS name WHERE to_regclass(name) IS NOT NULL);
  added weir.model_inputs[] := ARRAY(
    SELECT i FROM unnest(inputs) i EXCEPT SELECT i FROM weir.model_inputs i WHERE i.target = model.target);
  -- Weir's own views change with their tables' policies, and compute nothing else.
  views_now text := left(current_setting('server_version_num'), 2) || md5(ARRAY(
    SELECT pg_get_viewdef(source) FROM unnest(inputs) JOIN pg_class ON oid = source
    WHERE kind = 'reads' AND relkind = 'v' AND NOT EXISTS (SELECT FROM weir.tables WHERE masking_view = source)
      AND NOT EXISTS (SELECT FROM weir.plain_views WHERE view = source)
    ORDER BY source::text COLLATE "C")::text);
  remade text[];
BEGIN
  is_new_query := is_new_query OR EXISTS (
    SELECT FROM weir.model_definitions WHERE target = model.target AND views <> views_now AND left(views, 2) = left(views_now, 2));
  -- A new partition brings nothing that its parent's columns did not.
  remade := ARRAY(
    SELECT target_column FROM unnest(added) WHERE NOT EXISTS (SELECT FROM pg_inherits WHERE inhrelid = source)
    UNION
    SELECT target_column FROM weir.input_classes(analysis) WHERE is_new_query AND kind = 'derived' AND (classified).mask <> 'none');
  remade := array_remove(remade, NULL);
  IF added <> '{}' OR cardinality(inputs) <> (SELECT count(*) FROM weir.model_inputs WHERE target = model.target) THEN
    DELETE FROM weir.model_inputs WHERE target = model.target;
    INSERT INTO weir.model_inputs SELECT * FROM unnest(inputs);
  END IF;
  IF remade <> '{}' THEN
    UPDATE weir.classification SET status = 'pending', explicit = explicit AND class <> 'none'
    WHERE relation = model.target AND attname = ANY (remade) AND status = 'approved';
    UPDATE weir.model_definitions SET needs_scan = true WHERE target = model.target;
  END IF;
  PERFORM weir.inherit_classes(model.target, analysis, remade);
  UPDATE weir.model_definitions SET deparsed = analysis ->> 'deparsed', views = views_now
  WHERE target = model.target AND (deparsed, views) IS DISTINCT FROM (analysis ->> 'deparsed', views_now);
END
$$;

REVOKE ALL ON FUNCTION weir.execute_as, weir.analyse_query, weir.tables_named, weir.error_position, weir.table_state,
  weir.lock_model, weir.exact_cast, weir.texts, weir.joined, weir.owner_of, weir.model_session, weir.columns_of, weir.family,
  weir.inputs_of, weir.input_classes, weir.build_order, weir.strength, weir.inherit_classes, weir.follow_inputs FROM PUBLIC;


-- Checks a model's name and keys, and the columns that they name.

CREATE FUNCTION weir.model_named(caller regrole, wanted text) RETURNS weir.model_definitions
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  model weir.model_definitions;
  canonical text := weir.joined(parse_ident(wanted), '%I', '.');
BEGIN
  SELECT * INTO model FROM weir.model_definitions
  WHERE name = canonical OR target = to_regclass(canonical) ORDER BY name = canonical DESC LIMIT 1;
  IF NOT FOUND THEN
    RAISE undefined_object USING
      MESSAGE = format('model "%s" does not exist', wanted), HINT = 'The view weir.models lists yours.';
  ELSIF NOT pg_has_role(caller, weir.owner_of(model.target), 'USAGE') THEN
    RAISE insufficient_privilege USING MESSAGE = format('must be owner of model "%s"', wanted);
  END IF;
  RETURN model;
END
$$;

CREATE FUNCTION weir.model_name(given text) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  parts text[] := parse_ident(coalesce(given, ''));
BEGIN
  IF cardinality(parts) <> 2 OR parts[1] IN ('weir', 'information_schema') OR parts[1] LIKE 'pg\_%' THEN
    RAISE invalid_name USING MESSAGE = 'its name must be namespace.table, with a namespace of your own';
  ELSIF greatest(octet_length(parts[1]), octet_length(parts[2])) > 63 THEN
    RAISE name_too_long USING MESSAGE = 'its namespace and table must each have at most 63 bytes';
  END IF;
  RETURN weir.joined(parts, '%I', '.');
END
$$;

-- An array's members, or the parts of a text between the commas that are outside quotes and brackets.
CREATE FUNCTION weir.terms(list jsonb) RETURNS text[]
  LANGUAGE sql IMMUTABLE
  RETURN CASE jsonb_typeof(list) WHEN 'array' THEN array_remove(weir.texts(list), NULL) ELSE ARRAY(
    SELECT btrim(term[1], E' \t\r\n') FROM regexp_matches(list #>> '{}', '(?:"[^"]*"|[(][^)]*[)]|[^,])+', 'g') AS term
    WHERE term[1] ~ '\S') END;

-- A name may be given as it is, or as SQL spells it.
CREATE FUNCTION weir.columns_named(given text[], available text[]) RETURNS text[]
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  named text[] := '{}';
  one text;
BEGIN
  FOREACH one IN ARRAY given LOOP
    IF one <> ALL (available) THEN
      one := CASE WHEN one ~ '^".*"$' THEN replace(substr(one, 2, length(one) - 2), '""', '"') ELSE lower(one) END;
    END IF;
    IF one <> ALL (available) THEN
      RAISE undefined_column USING
        MESSAGE = format('it has no column "%s"', one), HINT = format('Its columns are %s.', weir.joined(available));
    ELSIF one = ANY (named) THEN
      RAISE duplicate_column USING MESSAGE = format('column "%s" is named twice', one);
    END IF;
    named := named || one;
  END LOOP;
  RETURN named;
END
$$;

-- Checks the keys that need no look at the query, and fills in their defaults.
CREATE FUNCTION weir.checked_keys(given jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  kinds jsonb := '{"name": "string", "server": "string", "query": "string", "mode": "string", "cursor_column": "string",
    "unique_key": "string or array", "partition_by": "string or array", "schedule": "string", "description": "string",
    "depends_on": "string or array", "lookback": "string or number", "allow_masked": "boolean",
    "allow_filtered": "boolean", "retries": "number", "ageing": "object"}';
  mode text := lower(coalesce(given ->> 'mode', 'replace'));
  key text;
  value jsonb;
BEGIN
  FOR key, value IN SELECT * FROM jsonb_each(given) LOOP
    IF NOT kinds ? key THEN
      RAISE invalid_parameter_value USING MESSAGE = format('"%s" is not a key of a model', key), COLUMN = key,
        HINT = format('The keys are %s.', weir.joined(ARRAY(SELECT jsonb_object_keys(kinds) ORDER BY 1), '%s'));
    ELSIF strpos(kinds ->> key, jsonb_typeof(value)) = 0 THEN
      RAISE invalid_parameter_value USING COLUMN = key,
        MESSAGE = format('%s must be of type %s, not %s', key, kinds ->> key, jsonb_typeof(value));
    ELSIF key IN ('cursor_column', 'unique_key', 'lookback') AND mode = 'replace' THEN
      RAISE invalid_parameter_value USING MESSAGE = format('%s needs the mode append or merge', key), COLUMN = key;
    END IF;
  END LOOP;
  IF NOT given ? 'query' THEN
    RAISE invalid_parameter_value USING MESSAGE = 'it has no query', COLUMN = 'query';
  ELSIF mode NOT IN ('replace', 'append', 'merge') THEN
    RAISE invalid_parameter_value USING
      MESSAGE = format('mode must be replace, append or merge, not "%s"', given ->> 'mode'), COLUMN = 'mode';
  ELSIF (mode = 'append' OR given ? 'lookback') AND NOT given ? 'cursor_column' THEN
    RAISE invalid_parameter_value USING COLUMN = 'mode',
      MESSAGE = format('%s needs a cursor_column', CASE mode WHEN 'append' THEN 'append' ELSE 'lookback' END);
  ELSIF mode = 'merge' AND weir.terms(given -> 'unique_key') = '{}' THEN
    RAISE invalid_parameter_value USING MESSAGE = 'merge needs a unique_key', COLUMN = 'mode';
  ELSIF given ->> 'retries' !~ '^([0-9]|10)$' THEN
    RAISE invalid_parameter_value USING MESSAGE = 'retries must be a whole number from 0 to 10', COLUMN = 'retries';
  END IF;
  RETURN '{"allow_masked": false, "allow_filtered": false, "retries": 2}' || given || jsonb_build_object('mode', mode);
END
$$;

CREATE FUNCTION weir.model_server(given text, former text) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  servers text[] := ARRAY(
    SELECT srvname FROM pg_foreign_server s JOIN pg_foreign_data_wrapper w ON w.oid = s.srvfdw
    WHERE fdwname = 'weir_iceberg' ORDER BY 1);
  server text := coalesce(given, former, CASE cardinality(servers) WHEN 1 THEN servers[1] END);
BEGIN
  IF server IS NULL OR server <> ALL (servers) THEN
    RAISE undefined_object USING
      MESSAGE = CASE WHEN server IS NULL THEN 'it needs a server' ELSE format('"%s" is not an Iceberg server', server) END,
      HINT = coalesce('The Iceberg servers are ' || weir.joined(servers) || '.', 'Create one of the wrapper weir_iceberg.');
  ELSIF server <> former THEN
    RAISE feature_not_supported USING
      MESSAGE = format('its table is on server "%s", and cannot move', former), HINT = 'Drop the model first.';
  END IF;
  RETURN server;
END
$$;

CREATE FUNCTION weir.check_cursor(definition jsonb, analysis jsonb) RETURNS void
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  chosen weir.model_column := (SELECT c FROM weir.columns_of(analysis) c WHERE name = definition ->> 'cursor_column');
  lookback text := definition ->> 'lookback';
BEGIN
  IF chosen.type !~ '^(integer|bigint|numeric[(][0-9,]*[)]|date|timestamp [a-z ]*)$' THEN
    RAISE datatype_mismatch USING
      MESSAGE = format('cursor "%s" has type %s, and must be a whole or decimal number, a date or a timestamp', chosen.name, chosen.type);
  ELSIF chosen.is_arbitrary THEN
    RAISE invalid_parameter_value USING MESSAGE = format('cursor "%s" must come from the source''s rows', chosen.name);
  ELSIF chosen.spans_rows AND (definition ->> 'mode' = 'append' OR lookback IS NOT NULL) THEN
    RAISE feature_not_supported USING
      MESSAGE = format('cursor "%s" passes through an aggregate, a window, a limit or a set operation', chosen.name),
      DETAIL = 'A later row of the source could change a row that has been stored.',
      HINT = 'Use replace, or merge with a unique_key.';
  ELSIF chosen.type ~ '^(date|time)' AND (lookback ~ '^\s*[0-9.]+\s*$' OR lookback::interval < '0') THEN
    RAISE invalid_parameter_value USING MESSAGE = 'lookback must be an interval such as ''3 days''', COLUMN = 'lookback';
  ELSIF chosen.type !~ '^(date|time)' AND lookback !~ '^\s*[0-9]{1,18}\s*$' THEN
    RAISE invalid_parameter_value USING MESSAGE = 'lookback must be a whole number, as the cursor is a number', COLUMN = 'lookback';
  END IF;
END
$$;

REVOKE ALL ON FUNCTION weir.model_named, weir.model_name, weir.terms, weir.columns_named, weir.checked_keys,
  weir.model_server, weir.check_cursor FROM PUBLIC;


-- Defining and dropping models.

-- Takes an Iceberg table that exists only if a model of the same owner made it, since a run replaces
-- its rows and reads them without a review.
CREATE FUNCTION weir.create_target(model weir.model_definitions, owner regrole, analysis jsonb, is_trial boolean)
  RETURNS weir.model_definitions
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
DECLARE
  session jsonb := weir.model_session(owner, model);
  parts text[] := parse_ident(model.name);
  owner_name text := pg_get_userbyid(owner);
  state jsonb;
BEGIN
  IF to_regnamespace(quote_ident(parts[1])) IS NULL THEN
    PERFORM weir.execute_as(session, format('CREATE SCHEMA %I', parts[1]));
  END IF;
  PERFORM weir.execute_as(session, format('CREATE FOREIGN TABLE %s (%s) SERVER %I OPTIONS (%s)',
    model.name, (SELECT string_agg(format('%I %s', name, type), ', ') FROM weir.columns_of(analysis)),
    model.definition ->> 'server',
    concat_ws(', ', format('schema_name %L, table_name %L', parts[1], parts[2]),
      'partition_by ' || quote_literal(model.definition ->> 'partition_by'),
      CASE WHEN NOT is_trial THEN 'create_if_missing ''true''' END)));
  model.target := model.name::regclass;
  state := weir.table_state(model.target);
  model.identity := state ->> 'identity';
  IF weir.owner_of(model.target) <> owner OR state IS NOT NULL AND owner_name IS DISTINCT FROM
     coalesce((state ->> 'progress')::jsonb ->> 'owner', CASE WHEN state ->> 'snapshot' IS NULL THEN state ->> 'creator' END) THEN
    RAISE duplicate_table USING COLUMN = 'name',
      MESSAGE = format('server "%s" has a table of that name that no model of %s made', model.definition ->> 'server', owner),
      HINT = 'Choose another name.';
  ELSIF NOT is_trial THEN
    INSERT INTO weir.managed_tables VALUES (model.target, model.identity) ON CONFLICT DO NOTHING;
    IF FOUND OR state ->> 'snapshot' IS NOT NULL THEN
      PERFORM weir.refresh(model.target);
    END IF;
  END IF;
  RETURN model;
END
$$;

-- New columns come at once, since the models downstream may name them. Other changes need the rows
-- of the next run.
CREATE FUNCTION weir.alter_target(model weir.model_definitions, analysis jsonb, changed text[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  layout text := model.definition ->> 'partition_by';
  has_layout boolean := EXISTS (
    SELECT FROM pg_foreign_table, pg_options_to_table(ftoptions) WHERE ftrelid = model.target AND option_name = 'partition_by');
  actions text;
BEGIN
  SELECT string_agg(format('ADD COLUMN %I %s', c.name, c.type), ', ') INTO actions FROM weir.columns_of(analysis) c
  WHERE 'query' = ANY (changed) AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = model.target AND attname = c.name);
  IF 'partition_by' = ANY (changed) AND (has_layout OR layout IS NOT NULL) THEN
    actions := concat_ws(', ', actions, CASE WHEN layout IS NULL THEN 'OPTIONS (DROP partition_by)'
      ELSE format('OPTIONS (%s partition_by %L)', CASE WHEN has_layout THEN 'SET' ELSE 'ADD' END, layout) END);
  END IF;
  IF actions IS NOT NULL THEN
    PERFORM weir.execute_as(weir.model_session(weir.owner_of(model.target), model),
                            format('ALTER FOREIGN TABLE %s %s', model.target, actions));
  END IF;
END
$$;

CREATE FUNCTION weir.store_model(model weir.model_definitions) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  job text := 'model ' || model.name;
  pattern text := model.definition ->> 'schedule';
  owner_now regrole := weir.owner_of(model.target);
BEGIN
  INSERT INTO weir.model_definitions (target, name, definition, search_path, time_zone, identity, filled_by)
  VALUES (model.target, model.name, model.definition, model.search_path, model.time_zone, model.identity, coalesce(model.filled_by, owner_now))
  ON CONFLICT (target) DO UPDATE SET definition = excluded.definition, search_path = excluded.search_path, filled_by = excluded.filled_by;
  DELETE FROM weir.jobs j WHERE j.name = job AND (pattern IS NULL OR j.owner <> owner_now);
  IF pattern IS NOT NULL AND NOT EXISTS (SELECT FROM weir.jobs j WHERE j.name = job AND j.cron = pattern) THEN
    PERFORM weir.put_schedule(job, pattern, format('CALL weir.run(%L)', model.name), owner_now);
  END IF;
END
$$;

-- A trial creates no Iceberg table, which a REST catalog would keep after a rollback.
CREATE FUNCTION weir.install_model(caller regrole, caller_path text, given jsonb, is_trial boolean) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  key text := 'name';
  model weir.model_definitions;
  former jsonb;
  definition jsonb;
  owner regrole := caller;
  analysis jsonb;
  names text[];
  changed text[];
  details text;
  advice text;
  named_key text;
BEGIN
  model.name := weir.model_name(given ->> 'name');
  IF EXISTS (SELECT FROM weir.model_definitions m WHERE m.name = model.name OR m.target = to_regclass(model.name)) THEN
    PERFORM weir.lock_model((weir.model_named(caller, model.name)).target);
    model := weir.model_named(caller, model.name);
    owner := weir.owner_of(model.target);
    former := model.definition;
    IF pg_has_role(caller, 'weir_steward', 'USAGE') THEN
      model.filled_by := owner;
    END IF;
  END IF;
  IF former ->> 'mode' = 'age' OR former IS NULL AND to_regclass(model.name) IS NOT NULL THEN
    RAISE duplicate_table USING MESSAGE = 'a table of that name exists, and is not a model';
  END IF;
  definition := weir.checked_keys(given) || jsonb_build_object('name', model.name);
  key := 'server';
  definition := definition || jsonb_build_object('server', weir.model_server(given ->> 'server',
    (SELECT srvname FROM pg_foreign_table JOIN pg_foreign_server s ON s.oid = ftserver WHERE ftrelid = model.target)));

  key := 'query';
  model.definition := definition;
  model.time_zone := coalesce(model.time_zone, current_setting('TimeZone'));
  IF former ->> 'query' IS DISTINCT FROM given ->> 'query' THEN
    model.search_path := caller_path;
  END IF;
  analysis := weir.analyse_query(weir.model_session(owner, model), given ->> 'query');
  PERFORM weir.execute_as(weir.model_session(owner, model), format('SELECT FROM (%s) AS q LIMIT 0', analysis ->> 'deparsed'));
  names := ARRAY(SELECT name FROM weir.columns_of(analysis));

  key := 'cursor_column';
  IF given ? key THEN
    definition := definition || jsonb_build_object(key, (weir.columns_named(ARRAY[given ->> key], names))[1], 'lookback', given ->> 'lookback');
    PERFORM weir.check_cursor(definition, analysis);
  END IF;
  key := 'unique_key';
  definition := definition || jsonb_build_object(key, nullif(weir.columns_named(weir.terms(given -> key), names), '{}'));
  key := 'partition_by';
  PERFORM weir.columns_named(ARRAY[substring(term FROM '((?:"[^"]*")+|[^\s(),]+)\s*[)]?$')], names)
  FROM unnest(weir.terms(given -> key)) AS term WHERE term ~ '[^\s(),]\s*[)]?$';
  definition := definition || jsonb_build_object(key, weir.joined(weir.terms(given -> key), '%s'));
  key := 'depends_on';
  definition := jsonb_strip_nulls(definition || jsonb_build_object(key, (
    SELECT array_agg(DISTINCT (weir.execute_as(weir.model_session(owner, model),
      format('SELECT %L::regclass::oid', name)) #>> '{rows,0,0}')::oid::regclass::text)
    FROM unnest(weir.terms(given -> key)) AS name)));
  key := 'ageing';
  IF coalesce(given -> key, former -> key) IS NOT NULL THEN
    definition := definition || jsonb_build_object(key,
      weir.checked_ageing(coalesce(given -> key, former -> key), definition, analysis));
  END IF;

  key := CASE WHEN former IS NULL THEN 'name' ELSE 'query' END;
  model.definition := definition;
  changed := ARRAY(SELECT DISTINCT k FROM jsonb_object_keys(definition || former) AS k
                   WHERE definition -> k IS DISTINCT FROM former -> k ORDER BY k);
  IF former IS NULL THEN
    model := weir.create_target(model, owner, analysis, is_trial);
  ELSE
    PERFORM weir.alter_target(model, analysis, changed);
  END IF;
  key := 'schedule';
  PERFORM weir.store_model(model);
  key := 'description';
  IF definition -> key IS DISTINCT FROM former -> key THEN
    PERFORM weir.execute_as(weir.model_session(owner, model),
                            format('COMMENT ON FOREIGN TABLE %s IS %L', model.target, definition ->> key));
  END IF;
  key := 'query';
  PERFORM weir.follow_inputs(model, analysis, model.deparsed IS DISTINCT FROM analysis ->> 'deparsed');
  IF former IS NULL OR changed <> '{}' THEN
    PERFORM weir.record('define model', model.target, NULL, weir.joined(changed, '%s'));
  END IF;
  RETURN jsonb_build_object('name', given ->> 'name', 'changed', changed,
    'change', CASE WHEN former IS NULL THEN 'created' WHEN changed = '{}' THEN 'unchanged' ELSE 'changed' END,
    'notices', weir.caveats(model, analysis, former IS NULL, changed));
EXCEPTION WHEN OTHERS THEN
  GET STACKED DIAGNOSTICS details = PG_EXCEPTION_DETAIL, advice = PG_EXCEPTION_HINT, named_key = COLUMN_NAME;
  PERFORM weir.raise_failure(jsonb_build_object(
    'sqlstate', SQLSTATE, 'message', SQLERRM, 'detail', details, 'hint', advice, 'model', given ->> 'name',
    'key', coalesce(nullif(named_key, ''), key), 'position', weir.error_position()));
END
$$;

-- What a model needs of its source, or leaves undone.
CREATE FUNCTION weir.caveats(model weir.model_definitions, analysis jsonb, is_new boolean, changed text[]) RETURNS text[]
LANGUAGE sql STABLE BEGIN ATOMIC
  SELECT array_agg(format('model "%s": %s', model.name, caveat)) FROM (
    SELECT caveat FROM (
      SELECT 'without a unique_key, rows are told apart by their values, so the source must not change rows that it has shown'
      WHERE NOT model.definition ? 'unique_key' AND NOT model.definition ? 'ageing' AND analysis -> 'primary_key' = '[]'
        AND (is_new OR changed && '{mode,unique_key}')
      UNION ALL
      SELECT 'late rows are found by comparing totals, so the source must keep a period''s rows while it can still gain any'
      WHERE model.definition ? 'ageing' AND (is_new OR changed && '{mode,ageing}')
      UNION ALL
      SELECT format('the rows that it holds stay as they are, unless you CALL weir.run(%L, full_refresh => true)', model.name)
      WHERE 'query' = ANY (changed) AND model.changed_at IS NOT NULL
    ) AS appending (caveat) WHERE model.definition ->> 'mode' = 'append'
    UNION ALL
    SELECT format('its query fixes no scale for %s, so a value that does not fit %s will fail the run; round or cast it',
                  string_agg(format('"%s"', name), ', '), min(type))
    FROM weir.columns_of(analysis) WHERE may_round AND (is_new OR 'query' = ANY (changed)) HAVING count(*) > 0
  ) AS caveats (caveat);
END;

-- The definitions, each after those that its query or its depends_on names.
CREATE FUNCTION weir.in_build_order(caller_path text, models jsonb) RETURNS jsonb[]
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  schemas text[] := weir.terms(to_jsonb(caller_path));
  by_name jsonb := '{}';
  needs jsonb := '{}';
  given jsonb;
  name text;
  key text;
  named jsonb;
  details text;
  advice text;
  blamed text;
BEGIN
  IF jsonb_typeof(models) IS DISTINCT FROM 'array' OR models @? 'strict $[*] ? (@.type() != "object")' THEN
    RAISE invalid_parameter_value USING MESSAGE = 'the models must be a JSON array of objects';
  ELSIF jsonb_array_length(models) > 2000 THEN
    RAISE program_limit_exceeded USING MESSAGE = 'one call can define at most 2000 models';
  END IF;
  FOR given IN SELECT jsonb_strip_nulls(jsonb_array_elements(models)) LOOP
    key := 'name';
    name := weir.model_name(given ->> 'name');
    IF by_name ? name THEN
      RAISE duplicate_object USING MESSAGE = 'it is defined twice';
    END IF;
    by_name := by_name || jsonb_build_object(name, given);
    key := 'query';
    named := weir.tables_named(weir.checked_keys(given) ->> 'query');
    key := 'depends_on';
    needs := needs || jsonb_build_object(name, ARRAY(
      SELECT weir.joined(parts, '%I', '.') FROM (
        SELECT array_remove(weir.texts(one), NULL) FROM jsonb_array_elements(named) AS one
        UNION SELECT parse_ident(one) FROM unnest(weir.terms(given -> key)) AS one) AS named (parts)));
  END LOOP;
  given := NULL;
  -- A bare name means the first table of that name on the search path, be it there yet or not.
  needs := (SELECT jsonb_object_agg(n.key, ARRAY(
      SELECT coalesce((SELECT schema || '.' || one FROM unnest(schemas) WITH ORDINALITY AS s (schema, place)
                       WHERE cardinality(parse_ident(one)) = 1
                         AND (by_name ? (schema || '.' || one) OR to_regclass(schema || '.' || one) IS NOT NULL)
                       ORDER BY place LIMIT 1), one)
      FROM unnest(weir.texts(n.value)) AS one)) FROM jsonb_each(needs) n);
  RETURN ARRAY(SELECT by_name -> one FROM unnest(weir.build_order(needs)) AS one);
EXCEPTION WHEN OTHERS THEN
  GET STACKED DIAGNOSTICS details = PG_EXCEPTION_DETAIL, advice = PG_EXCEPTION_HINT, blamed = COLUMN_NAME, name = TABLE_NAME;
  PERFORM weir.raise_failure(jsonb_build_object(
    'sqlstate', SQLSTATE, 'message', replace(SQLERRM, format('model "%s": ', name), ''), 'detail', details, 'hint', advice,
    'model', coalesce(given, by_name -> name) ->> 'name', 'position', weir.error_position(),
    'key', CASE WHEN given IS NOT NULL THEN coalesce(nullif(blamed, ''), key) END));
END
$$;

CREATE FUNCTION weir.install_models(caller regrole, caller_path text, models jsonb, dry_run boolean) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  ordered jsonb[] := weir.in_build_order(caller_path, models);
  results jsonb[];
  given jsonb;
  is_trial boolean;
BEGIN
  FOREACH is_trial IN ARRAY '{true,false}'::boolean[] LOOP
    BEGIN
      results := '{}';
      FOREACH given IN ARRAY ordered LOOP
        results := results || weir.install_model(caller, caller_path, given, is_trial);
      END LOOP;
      -- A cycle can also pass through views, and through models that were there before.
      PERFORM weir.build_order(weir.upstream_models(NULL, ARRAY(
        SELECT (weir.model_named(caller, one ->> 'name')).target FROM unnest(ordered) AS one)));
      EXIT WHEN NOT is_trial OR NOT dry_run AND NOT to_jsonb(results) @> '[{"change": "created"}]';
      RAISE SQLSTATE 'WR000';
    EXCEPTION WHEN SQLSTATE 'WR000' THEN
      EXIT WHEN dry_run;
    END;
  END LOOP;
  FOR given IN SELECT jsonb_path_query(to_jsonb(results), '$[*].notices[*] ? (@ != null)') LOOP
    RAISE NOTICE USING MESSAGE = given #>> '{}';
  END LOOP;
  RETURN to_jsonb(results);
END
$$;

-- These models and all upstream that `caller` may run (NULL for anyone), as weir.build_order takes them.
CREATE FUNCTION weir.upstream_models(caller regrole, targets regclass[]) RETURNS jsonb
LANGUAGE sql STABLE BEGIN ATOMIC
  WITH RECURSIVE needs (target, source) AS (
    SELECT NULL::regclass, unnest(targets)
    UNION
    SELECT i.target, i.source FROM needs n
    JOIN weir.model_inputs i ON i.target = n.source AND i.target_column IS NULL
    JOIN weir.model_definitions m ON m.target = i.source AND m.definition ->> 'mode' <> 'age'
    WHERE caller IS NULL OR pg_has_role(caller, weir.owner_of(i.source), 'USAGE'))
  SELECT jsonb_object_agg(m.name, ARRAY(
    SELECT u.name FROM needs n JOIN weir.model_definitions u ON u.target = n.source WHERE n.target = m.target))
  FROM weir.model_definitions m WHERE m.target IN (SELECT source FROM needs);
END;

CREATE FUNCTION weir.remove_model(caller regrole, wanted text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  model weir.model_definitions := weir.model_named(caller, wanted);
  users text[] := ARRAY(
    SELECT DISTINCT name FROM weir.model_inputs JOIN weir.model_definitions USING (target) WHERE source = model.target ORDER BY 1);
BEGIN
  IF model.definition ->> 'mode' = 'age' THEN
    RAISE wrong_object_type USING
      MESSAGE = format('"%s" has tiers, and is not a model', wanted), HINT = 'Remove them with weir.drop_ageing.';
  ELSIF users <> '{}' THEN
    RAISE dependent_objects_still_exist USING
      MESSAGE = format('cannot drop model "%s" because other models depend on it', wanted),
      DETAIL = format('They are %s.', weir.joined(users, '%s'));
  END IF;
  PERFORM weir.lock_model(model.target);
  PERFORM weir.record('drop model', model.target, NULL, NULL);
  PERFORM weir.execute_as(weir.model_session(caller, model), format('DROP FOREIGN TABLE %s', model.target));
END
$$;

REVOKE ALL ON FUNCTION weir.create_target, weir.alter_target, weir.store_model, weir.install_model, weir.caveats,
  weir.in_build_order, weir.install_models, weir.upstream_models, weir.remove_model FROM PUBLIC;


-- The calls by which users define and drop models and their tiers.

CREATE FUNCTION weir.serve_model_request(caller regrole, caller_path text, action text, arguments jsonb) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  details text;
  advice text;
  model text;
  key text;
  place text;
BEGIN
  CASE action
    WHEN 'define' THEN
      RETURN weir.install_models(caller, caller_path, arguments -> 'models', arguments @> '{"dry_run": true}');
    WHEN 'drop' THEN
      PERFORM weir.remove_model(caller, arguments ->> 'name');
    WHEN 'define ageing' THEN
      PERFORM weir.install_ageing(caller, (arguments ->> 'target')::oid, arguments -> 'ageing', arguments ->> 'schedule');
    WHEN 'drop ageing' THEN
      PERFORM weir.remove_ageing(caller, (arguments ->> 'target')::oid);
  END CASE;
  RETURN '[]';
EXCEPTION WHEN OTHERS THEN
  GET STACKED DIAGNOSTICS details = PG_EXCEPTION_DETAIL, advice = PG_EXCEPTION_HINT,
    model = TABLE_NAME, key = COLUMN_NAME, place = CONSTRAINT_NAME;
  RETURN jsonb_build_object('sqlstate', SQLSTATE, 'message', replace(SQLERRM, format('model "%s": ', model), ''),
    'detail', details, 'hint', advice, 'model', model, 'key', key, 'position', place);
END
$$;

REVOKE ALL ON FUNCTION weir.serve_model_request FROM PUBLIC;

-- Hands the current user and its search path to weir.serve_model_request. So neither it nor its
-- callers below have a search path of their own, and they look up no name when they run.
CREATE FUNCTION weir.model_request(action text, arguments jsonb) RETURNS jsonb
  LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'model_request_wrapper';

CREATE FUNCTION weir.define_models(models jsonb, dry_run boolean = false)
  RETURNS TABLE (name text, change text, changed text[])
LANGUAGE sql BEGIN ATOMIC
  SELECT * FROM jsonb_to_recordset(weir.raise_failure(weir.model_request('define',
    jsonb_build_object('models', models, 'dry_run', dry_run)))) AS r (name text, change text, changed text[]);
END;
COMMENT ON FUNCTION weir.define_models IS 'Defines or changes several models, all or none';

CREATE FUNCTION weir.define_model(
  name text, server text, query text, mode text = 'replace', cursor_column text = NULL, unique_key text = NULL,
  partition_by text = NULL, schedule text = NULL, description text = NULL, depends_on text = NULL, lookback text = NULL,
  allow_masked boolean = false, allow_filtered boolean = false, retries integer = 2) RETURNS text
LANGUAGE sql BEGIN ATOMIC
  SELECT d.change FROM weir.define_models(jsonb_build_array(jsonb_build_object(
    'name', name, 'server', server, 'query', query, 'mode', mode, 'cursor_column', cursor_column, 'unique_key', unique_key,
    'partition_by', partition_by, 'schedule', schedule, 'description', description, 'depends_on', depends_on,
    'lookback', lookback, 'allow_masked', allow_masked, 'allow_filtered', allow_filtered, 'retries', retries))) d;
END;
COMMENT ON FUNCTION weir.define_model IS 'Defines or changes a query whose result weir.run keeps in an Iceberg table';

CREATE FUNCTION weir.drop_model(name text) RETURNS void
LANGUAGE sql BEGIN ATOMIC
  SELECT weir.raise_failure(weir.model_request('drop', jsonb_build_object('name', name)));
END;
COMMENT ON FUNCTION weir.drop_model IS 'Drops a model and its foreign table. The Iceberg table stays';

CREATE FUNCTION weir.define_ageing(
  target regclass, time_column text, tiers text, group_by text, measures text, discard text = NULL, schedule text = NULL)
  RETURNS void
LANGUAGE sql BEGIN ATOMIC
  SELECT weir.raise_failure(weir.model_request('define ageing', jsonb_build_object(
    'target', target::oid, 'schedule', schedule, 'ageing', jsonb_build_object(
      'time_column', time_column, 'tiers', tiers, 'group_by', group_by, 'measures', measures, 'discard', discard))));
END;
COMMENT ON FUNCTION weir.define_ageing IS 'Says how weir.run rolls up the old rows of an Iceberg table';

CREATE FUNCTION weir.drop_ageing(target regclass) RETURNS void
LANGUAGE sql BEGIN ATOMIC
  SELECT weir.raise_failure(weir.model_request('drop ageing', jsonb_build_object('target', target::oid)));
END;
COMMENT ON FUNCTION weir.drop_ageing IS 'Stops rolling up a table''s rows';


-- Loading a model's rows. Everything here writes SQL, and runs it as the model's owner.
--
-- No source says which rows have committed since the last run, so a cursor alone would lose those
-- that tie or commit late. A run therefore stores a tally (a count and a checksum) of the source's
-- rows up to its mark. When the next run's tally of that range differs, it narrows down where source
-- and target differ, and compares the rows there. The tally is always taken before rows are read, so a
-- row that arrives in between causes a needless comparison, and never a loss.

-- One run of one model. Names of columns are raw, and all other texts are SQL.
CREATE TYPE weir.build AS (
  model weir.model_definitions,
  session jsonb,
  analysis jsonb,
  source text,
  -- The foreign table to write through.
  writer text,
  columns text[],
  keys text[],
  cursor text,
  cursor_type text,
  -- A pattern of format() that makes a float of a cursor's value.
  place text,
  -- Two aggregates: a count and a checksum.
  tally text,
  -- The condition on rows that are not rolled up, and for each grain the time before which rows are.
  detail text,
  horizons jsonb
);

CREATE FUNCTION weir.report_step(model text, step text) RETURNS void
  LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'report_step_wrapper';
-- TRUNCATE, without the lock that would stop readers.
CREATE FUNCTION weir.empty_table(target regclass, identity text) RETURNS void
  LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'empty_table_wrapper';

CREATE FUNCTION weir.fetch(b weir.build, statement text) RETURNS jsonb
  LANGUAGE sql
  RETURN weir.execute_as(b.session, statement) -> 'rows';

CREATE FUNCTION weir.insert_rows(b weir.build, relation text, condition text) RETURNS bigint
  LANGUAGE sql
  RETURN (weir.execute_as(b.session, format('INSERT INTO %s (%2$s) SELECT %2$s FROM %3$s AS s WHERE %4$s',
    b.writer, weir.joined(b.columns), relation, condition)) ->> 'count')::bigint;

CREATE FUNCTION weir.up_to(b weir.build, mark text) RETURNS text
  LANGUAGE sql STABLE
  RETURN format('(%s%s IS NULL)', b.cursor || ' <= ' || quote_literal(mark) || ' OR ', b.cursor);

CREATE FUNCTION weir.beyond(b weir.build, mark text) RETURNS text
  LANGUAGE sql STABLE
  RETURN b.cursor || coalesce(' > ' || quote_literal(mark), ' IS NOT NULL');

-- Chooses forms that the source computes itself. Squares keep small whole numbers from cancelling out.
CREATE FUNCTION weir.with_cursor(b weir.build) RETURNS weir.build
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  name_of_cursor text := (b.model).definition ->> 'cursor_column';
  in_engine boolean := EXISTS (SELECT FROM weir.inputs_of(b.analysis) JOIN weir.foreign_tables ON relation = source);
  terms text[];
BEGIN
  SELECT quote_ident(name), type INTO b.cursor, b.cursor_type FROM weir.columns_of(b.analysis) WHERE name = name_of_cursor;
  b.place := CASE
    WHEN b.cursor_type = 'date' THEN '(%s - date ''1970-01-01'')::float8'
    WHEN b.cursor_type !~ '^timestamp' THEN '%s::float8'
    WHEN in_engine THEN 'date_part(''epoch'', %s)'
    ELSE format('date_part(''epoch'', %%s - %s ''epoch'')', b.cursor_type) END;
  terms := ARRAY(
    SELECT format(CASE
      WHEN type ~ '^(integer|bigint)$' THEN '(%1$I::bigint %% 1000003) * (%1$I::bigint %% 1000003 + 1000003)'
      WHEN type ~ '^numeric.*[)]$' THEN '%I'
      WHEN type = 'date' THEN '(%1$I - date ''1970-01-01'')::bigint * (%1$I - date ''1900-01-01'')'
      WHEN type ~ '^timestamp.*e$' AND in_engine THEN 'extract(epoch FROM %I)'
      WHEN type ~ '^timestamp.*e$' THEN '(date_part(''epoch'', %I - ' || type || ' ''epoch'') * 1000000)::bigint'
      WHEN type = 'text' AND NOT in_engine THEN 'hashtext(%I)'
      WHEN type = 'uuid' AND NOT in_engine THEN 'uuid_hash(%I)' END, name)
    FROM weir.columns_of(b.analysis)
    WHERE name = name_of_cursor OR name = ANY (coalesce(nullif(b.keys, '{}'), weir.texts(b.analysis -> 'primary_key'))));
  b.tally := 'count(*), ' || (
    SELECT string_agg(format('%s * coalesce(sum(%s), 0)::numeric', 7919 * n, term), ' + ')
    FROM unnest(array_remove(terms, NULL)) WITH ORDINALITY AS each (term, n));
  RETURN b;
END
$$;

-- The rows that a run looks at again: all, unless a lookback counts from where the last run got to.
CREATE FUNCTION weir.recent(b weir.build, progress jsonb) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  lookback text := (b.model).definition ->> 'lookback';
  reached text := progress ->> 'reached';
BEGIN
  IF lookback IS NULL OR reached IS NULL THEN
    RETURN 'true';
  END IF;
  RETURN format('(%1$s >= %2$L OR %1$s IS NULL)', b.cursor, weir.fetch(b, format(CASE WHEN b.cursor_type ~ '^(date|time)'
    THEN 'SELECT (%1$L::%3$s - %2$L::interval)::%3$s'
    ELSE 'SELECT greatest(%1$L::numeric - %2$L::numeric, least(%1$L::numeric, -2147483648))' END,
    reached, lookback, b.cursor_type)) #>> '{0,0}');
END
$$;

-- Where the next lookback counts from: the new mark, unless that lies in the future, where one row
-- would push all others out. Then it is the last cursor value that does not.
CREATE FUNCTION weir.reached(b weir.build, former jsonb, mark text) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  present text := CASE WHEN b.cursor_type ~ '^(date|time)'
    THEN weir.fetch(b, format('SELECT now()::%1$s WHERE %2$L > now()::%1$s', b.cursor_type, mark)) #>> '{0,0}' END;
BEGIN
  IF present IS NULL THEN
    RETURN mark;
  END IF;
  RETURN coalesce(weir.fetch(b, format('SELECT max(%1$s) FROM %2$s AS s WHERE %1$s <= %3$L AND %4$s',
    b.cursor, b.source, present, weir.recent(b, former))) #>> '{0,0}', former ->> 'reached');
END
$$;

-- What the source has gained up to the stored mark (NULL if that is unknown) and beyond it, and the
-- progress of a run that has loaded all this.
CREATE FUNCTION weir.survey(b weir.build, INOUT progress jsonb, OUT gained numeric, OUT drift numeric, OUT added numeric)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  mark text := progress ->> 'mark';
  former jsonb := progress;
  newer jsonb;
  older jsonb;
BEGIN
  PERFORM weir.report_step((b.model).name, 'looking for new rows');
  progress := progress - '{count,checksum,reached}'::text[];
  newer := weir.fetch(b, format('SELECT %s, max(%s) FROM %s AS s WHERE %s', b.tally, b.cursor, b.source, weir.beyond(b, mark))) -> 0;
  added := newer ->> 0;
  progress := progress || CASE WHEN added > 0 THEN jsonb_build_object('mark', newer -> 2, 'earlier', mark) ELSE jsonb_build_object('mark', mark) END;
  IF (b.model).definition ? 'lookback' THEN
    progress := progress || jsonb_build_object('reached', weir.reached(b, former, progress ->> 'mark'));
  ELSE
    older := weir.fetch(b, format('SELECT %s FROM %s AS s WHERE %s', b.tally, b.source, weir.up_to(b, mark))) -> 0;
    gained := (older ->> 0)::numeric - (former ->> 'count')::numeric;
    drift := (older ->> 1)::numeric - (former ->> 'checksum')::numeric;
    progress := progress || jsonb_build_object(
      'count', (older ->> 0)::numeric + added, 'checksum', ((older ->> 1)::numeric + (newer ->> 1)::numeric)::text);
  END IF;
END
$$;

-- A condition of at most 32 ranges that covers the wanted parts, or NULL if none is. `parts` holds
-- [least, greatest, wanted] in order.
CREATE FUNCTION weir.ranges(subject text, parts jsonb) RETURNS text
LANGUAGE sql STABLE BEGIN ATOMIC
  WITH listed AS (
    SELECT n, part ->> 0 AS low, part ->> 1 AS high, (part ->> 2)::boolean AS wanted,
           count(*) FILTER (WHERE NOT (part ->> 2)::boolean) OVER (ORDER BY n) AS island
    FROM jsonb_array_elements(parts) WITH ORDINALITY AS each (part, n)
  ), numbered AS (
    SELECT *, dense_rank() OVER (ORDER BY island) AS nth FROM listed WHERE wanted AND low IS NOT NULL
  )
  SELECT '(' || string_agg(term, ' OR ') || ')' FROM (
    SELECT format('%s BETWEEN %L AND %L', subject, (array_agg(low ORDER BY n))[1], (array_agg(high ORDER BY n DESC))[1])
    FROM numbered GROUP BY (nth - 1) * 32 / (SELECT max(nth) FROM numbered)
    UNION
    SELECT subject || ' IS NULL' FROM listed WHERE wanted AND low IS NULL) AS terms (term);
END;

-- Narrows a condition to the ranges of the cursor in which source and target have different tallies,
-- or to NULL. Also gives by how much the source's tally exceeds the target's.
CREATE FUNCTION weir.differences(b weir.build, INOUT condition text, OUT gained numeric, OUT drift numeric)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET extra_float_digits = 3 AS $$
DECLARE
  bounds jsonb;
  histogram text;
  compared record;
BEGIN
  FOR pass IN 1..3 LOOP
    bounds := weir.fetch(b, format('SELECT min(%1$s), max(%1$s), %2$s, %3$s FROM %4$s AS s WHERE %5$s', b.cursor,
      format(b.place, format('min(%s)', b.cursor)), format(b.place, format('max(%s)', b.cursor)), b.source, condition)) -> 0;
    histogram := format(
      'floor((%2$s - %3$L) / %4$L::float8), %5$s, min(%1$s), max(%1$s) FROM ', b.cursor, format(b.place, b.cursor),
      coalesce(bounds ->> 2, '0'), greatest(((bounds ->> 3)::float8 - (bounds ->> 2)::float8) / 1024, 1e-6), b.tally);
    SELECT bool_or(differs) AS differs, sum(s_count) FILTER (WHERE differs) AS suspects,
           max(bucket) FILTER (WHERE differs) - min(bucket) FILTER (WHERE differs) AS spread,
           coalesce(sum(s_count), 0) - coalesce(sum(t_count), 0) AS gained, coalesce(sum(s_sum), 0) - coalesce(sum(t_sum), 0) AS drift,
           jsonb_agg(jsonb_build_array(low, high, differs) ORDER BY bucket) FILTER (WHERE s_count IS NOT NULL) AS parts
    INTO compared
    FROM (
      SELECT (r ->> 0)::float8 AS bucket,
             max((r ->> 1)::numeric) FILTER (WHERE is_source) AS s_count, max((r ->> 2)::numeric) FILTER (WHERE is_source) AS s_sum,
             max((r ->> 1)::numeric) FILTER (WHERE NOT is_source) AS t_count, max((r ->> 2)::numeric) FILTER (WHERE NOT is_source) AS t_sum,
             max(r ->> 3) FILTER (WHERE is_source) AS low, max(r ->> 4) FILTER (WHERE is_source) AS high
      FROM (VALUES (true, b.source), (false, b.writer)) AS sides (is_source, relation),
           jsonb_array_elements(weir.fetch(b, format(
             'SELECT %1$s %2$s AS s WHERE %3$s AND (%4$s BETWEEN %5$L AND %6$L OR %4$s IS NULL) GROUP BY 1',
             histogram, relation, condition, b.cursor, bounds ->> 0, bounds ->> 1))) AS r
      GROUP BY 1) AS buckets,
    LATERAL (SELECT s_count IS NOT NULL AND (s_count, s_sum) IS DISTINCT FROM (t_count, t_sum)) AS verdict (differs);
    gained := coalesce(gained, compared.gained);
    drift := coalesce(drift, compared.drift);
    condition := condition || ' AND ' || weir.ranges(b.cursor, compared.parts);
    EXIT WHEN (compared.suspects > 50000 AND compared.spread < 512 AND bounds -> 0 <> bounds -> 1) IS NOT TRUE;
  END LOOP;
END
$$;

CREATE FUNCTION weir.key_faults(b weir.build, relation text, condition text, OUT has_nulls boolean, OUT has_repeats boolean)
LANGUAGE sql BEGIN ATOMIC
  SELECT r ->> 0 = 't', r ->> 1 = 't' FROM jsonb_array_elements(weir.fetch(b, format(
    'SELECT bool_or(%s), max("weir.rows") > 1 FROM (SELECT %2$s, count(*) AS "weir.rows" FROM %3$s AS s WHERE %4$s GROUP BY %2$s) AS k',
    weir.joined(b.keys, '%I IS NULL', ' OR '), weir.joined(b.keys), relation, condition))) AS r;
END;

-- The columns whose values tell two rows apart. One such as now() differs on every reading.
CREATE FUNCTION weir.telling_columns(b weir.build) RETURNS text[]
  LANGUAGE sql STABLE
  RETURN ARRAY(SELECT name FROM weir.columns_of(b.analysis) WHERE NOT is_arbitrary);

-- Stores one of these rows for each key. Merging takes the last by the cursor, over any stored row
-- that differs. Appending takes the first, and leaves stored rows alone.
CREATE FUNCTION weir.store_by_key(b weir.build, condition text) RETURNS bigint
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  merges boolean := (b.model).definition ->> 'mode' = 'merge';
  faults record := weir.key_faults(b, b.source, condition);
  same_key text := weir.joined(b.keys, 't.%1$I = s.%1$I', ' AND ');
  ranking text := format('OVER (PARTITION BY %s %s) AS "weir.rank" FROM %s AS s WHERE %s AND %s', weir.joined(b.keys),
    'ORDER BY ' || b.cursor || CASE WHEN merges THEN ' DESC NULLS LAST' ELSE '' END,
    b.source, condition, weir.joined(b.keys, '%I IS NOT NULL', ' AND '));
  chosen text := format('(SELECT * FROM (SELECT *, row_number() %s) AS s WHERE "weir.rank" = 1)', ranking);
  deleted bigint := 0;
BEGIN
  IF faults.has_nulls IS NULL THEN
    RETURN 0;
  ELSIF faults.has_nulls THEN
    RAISE not_null_violation USING MESSAGE = format('the source has a row whose unique_key (%s) holds NULL', weir.joined(b.keys));
  ELSIF merges AND faults.has_repeats AND (weir.key_faults(b, format(
      '(SELECT DISTINCT %s FROM (SELECT *, rank() %s) AS s WHERE "weir.rank" = 1)',
      weir.joined(ARRAY(SELECT unnest(b.keys) UNION SELECT unnest(weir.telling_columns(b)))), ranking), 'true')).has_repeats THEN
    RAISE cardinality_violation USING
      MESSAGE = format('the source has different rows with one unique_key (%s)', weir.joined(b.keys)),
      HINT = 'Make the key unique, or give a cursor_column that says which row is the latest.';
  ELSIF merges THEN
    deleted := weir.execute_as(b.session, format('DELETE FROM %s AS t USING %s AS s WHERE %s AND (%s)', b.writer, chosen,
      same_key, coalesce(weir.joined(weir.telling_columns(b), 't.%1$I IS DISTINCT FROM s.%1$I', ' OR '), 'false'))) ->> 'count';
  END IF;
  RETURN greatest(deleted,
    weir.insert_rows(b, chosen, format('NOT EXISTS (SELECT FROM %s AS t WHERE %s)', b.writer, same_key)));
END
$$;

-- Loads an empty target. Keys seldom repeat, and looking afterwards is cheaper than sorting first.
CREATE FUNCTION weir.fill(b weir.build, condition text) RETURNS bigint
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  written bigint;
BEGIN
  PERFORM weir.report_step((b.model).name, 'loading all rows');
  IF b.detail IS NOT NULL THEN
    RETURN weir.insert_rows(b, weir.aged_source(b, condition), 'true');
  END IF;
  written := weir.insert_rows(b, b.source, condition);
  IF b.keys <> '{}' AND (SELECT has_nulls OR has_repeats FROM weir.key_faults(b, b.writer, 'true')) THEN
    PERFORM weir.empty_table((b.model).target, (b.model).identity);
    written := weir.store_by_key(b, condition);
  END IF;
  RETURN written;
END
$$;

-- Appends those of these rows that the target lacks, counting equal rows. Without a key, a changed row
-- looks like one that went and one that came, so nothing is appended at a cursor value that lost a row.
-- `doubts` says that there was such a value, and `must_refuse` that changes alone cannot explain it.
CREATE FUNCTION weir.append_missing(b weir.build, condition text, comparable text[],
                                    OUT written bigint, OUT doubts boolean, OUT must_refuse boolean)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  primary_key text[] := weir.texts(b.analysis -> 'primary_key');
  paired text := format($sql$(
    SELECT *, row_number() OVER (PARTITION BY %1$s, "weir.side")
              > count(*) OVER (PARTITION BY %1$s) - count(*) OVER (PARTITION BY %1$s, "weir.side") AS "weir.alone"
    FROM (SELECT %2$s, 1 AS "weir.side" FROM %3$s AS s WHERE %5$s UNION ALL SELECT %2$s, 0 FROM %4$s AS t WHERE %5$s) AS sides)$sql$,
    weir.joined(ARRAY(SELECT (b.model).definition ->> 'cursor_column' UNION SELECT unnest(coalesce(nullif(primary_key, '{}'), comparable)))),
    weir.joined(b.columns), b.source, b.writer, condition);
  came text := '"weir.alone" AND "weir.side" = 1';
  went text := '"weir.alone" AND "weir.side" = 0';
BEGIN
  IF b.keys <> '{}' THEN
    written := weir.store_by_key(b, condition);
  ELSIF primary_key <> '{}' THEN
    written := weir.insert_rows(b, paired, came);
  ELSE
    SELECT r ->> 0 <> '0', r ->> 1 = 't' INTO doubts, must_refuse FROM jsonb_array_elements(weir.fetch(b, format(
      'SELECT count(*), bool_or(came <> went) FROM (SELECT count(*) FILTER (WHERE %s) AS came, count(*) FILTER (WHERE %s) AS went
       FROM %s AS p GROUP BY %s) AS each WHERE came > 0 AND went > 0', came, went, paired, b.cursor))) AS r;
    written := weir.insert_rows(b,
      format('(SELECT *, bool_or(%s) OVER (PARTITION BY %s) AS "weir.lost" FROM %s AS p)', went, b.cursor, paired),
      came || ' AND NOT "weir.lost"');
  END IF;
END
$$;

-- Appends the rows up to the stored mark that the last run did not see. Most lie at the mark or in the
-- last batch, so those are tried first, and suffice if they account for all that the source gained.
CREATE FUNCTION weir.append_late(b weir.build, progress jsonb, gained numeric, drift numeric) RETURNS bigint
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  old_rows text := weir.up_to(b, progress ->> 'mark');
  recent text := weir.recent(b, progress);
  since text;
  differing record;
  is_explained boolean;
  outcome record;
  written bigint := 0;
  doubts boolean;
BEGIN
  PERFORM weir.report_step((b.model).name, 'looking for late rows');
  FOREACH since IN ARRAY CASE WHEN gained > 0 THEN array_remove(ARRAY[progress ->> 'mark', progress ->> 'earlier'], NULL) END || NULL::text LOOP
    differing := weir.differences(b, concat_ws(' AND ', old_rows, recent, b.detail, b.cursor || ' >= ' || quote_literal(since)));
    is_explained := (differing.gained, differing.drift) = (gained, drift);
    EXIT WHEN is_explained;
  END LOOP;
  IF differing.condition IS NOT NULL THEN
    outcome := weir.append_missing(b, differing.condition, weir.texts(progress -> 'comparable'));
    written := outcome.written;
    IF outcome.must_refuse OR outcome.doubts AND written < gained THEN
      RAISE object_not_in_prerequisite_state USING
        MESSAGE = 'cannot tell the source''s new rows from its changed ones',
        DETAIL = format('Among rows with one value of %s, some have changed or gone, and others have come.', b.cursor),
        HINT = 'Give the model a unique_key.';
    END IF;
  END IF;
  IF b.detail IS NOT NULL AND is_explained IS NOT TRUE THEN
    written := written + weir.append_late_totals(b, old_rows, recent, gained - written);
  END IF;
  RETURN written;
END
$$;

-- How many of the `counted` rows under a condition the target lacks, now that `written` are stored.
CREATE FUNCTION weir.unread(b weir.build, condition text, counted numeric, written bigint) RETURNS numeric
  LANGUAGE sql
  RETURN counted - CASE WHEN written >= counted OR b.keys = '{}' THEN written
    ELSE (weir.fetch(b, format('SELECT count(*) FROM %s AS s WHERE %s AND EXISTS (SELECT FROM %s AS t WHERE %s %s)',
      b.source, condition, b.writer, weir.joined(b.keys, 't.%1$I = s.%1$I', ' AND '),
      CASE WHEN (b.model).definition ->> 'mode' = 'merge' THEN format('AND (t.%1$s >= s.%1$s OR s.%1$s IS NULL)', b.cursor) END
    )) #>> '{0,0}')::numeric END;

-- Rows that were counted and then not read may come back, as when the reading met a replica that lags.
-- Taking them off the count makes the next run look for them. Late rows that are `doubted` may be mere
-- repeats, so the next run is told not to doubt them again.
CREATE FUNCTION weir.less_unread(progress jsonb, unread numeric, doubted numeric) RETURNS jsonb
  LANGUAGE sql IMMUTABLE
  RETURN CASE WHEN progress ? 'count' THEN progress || jsonb_build_object('doubted', greatest(doubted, 0),
    'count', (progress ->> 'count')::numeric - greatest(unread, 0) - greatest(doubted, 0)) ELSE progress END;

CREATE FUNCTION weir.append_rows(b weir.build, is_empty boolean, INOUT progress jsonb, OUT written bigint)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  seen record := weir.survey(b, progress);
  all_seen text := weir.up_to(b, seen.progress ->> 'mark');
  new_rows text;
  loaded bigint;
  unread numeric;
  doubted numeric;
BEGIN
  IF is_empty THEN
    written := weir.fill(b, all_seen);
    loaded := CASE WHEN b.detail IS NULL THEN written ELSE (weir.fetch(b, format('SELECT coalesce(sum(%I), 0) FROM %s',
      weir.counter((b.model).definition -> 'ageing', b.analysis), b.writer)) #>> '{0,0}')::bigint END;
    progress := weir.less_unread(seen.progress, weir.unread(b, all_seen, seen.added, loaded), 0);
    RETURN;
  END IF;
  -- Without a mark, any row may be in the target already.
  IF NOT progress ? 'mark' THEN
    progress := progress || jsonb_build_object('mark', seen.progress -> 'mark');
    seen.added := 0;
  END IF;
  written := CASE WHEN (seen.gained, seen.drift) = (0, 0) THEN 0 ELSE weir.append_late(b, progress, seen.gained, seen.drift) END;
  doubted := seen.gained - written - coalesce((progress ->> 'doubted')::numeric, 0);
  IF seen.added > 0 THEN
    PERFORM weir.report_step((b.model).name, format('loading %s new rows', seen.added));
    new_rows := weir.beyond(b, progress ->> 'mark') || ' AND ' || all_seen;
    loaded := CASE b.keys WHEN '{}' THEN weir.insert_rows(b, b.source, new_rows) ELSE weir.store_by_key(b, new_rows) END;
    written := written + loaded;
    unread := weir.unread(b, new_rows, seen.added, loaded);
  END IF;
  progress := weir.less_unread(seen.progress, unread, doubted);
END
$$;

CREATE FUNCTION weir.target_agrees(b weir.build, progress jsonb) RETURNS boolean
  LANGUAGE sql
  RETURN CASE WHEN progress ? 'count' THEN (
    SELECT ((r ->> 0)::numeric, (r ->> 1)::numeric) = ((progress ->> 'count')::numeric, (progress ->> 'checksum')::numeric)
    FROM jsonb_array_elements(weir.fetch(b, format('SELECT %s FROM %s WHERE %s', b.tally, b.writer, weir.up_to(b, progress ->> 'mark')))) AS r)
  ELSE false END;

CREATE FUNCTION weir.merge_rows(b weir.build, is_empty boolean, INOUT progress jsonb, OUT written bigint)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  seen record := weir.survey(b, progress);
  mark text := progress ->> 'mark';
  late text;
  doubted numeric;
BEGIN
  PERFORM weir.report_step((b.model).name, 'merging');
  IF is_empty THEN
    written := weir.fill(b, 'true');
  ELSIF mark IS NULL THEN
    written := weir.store_by_key(b, 'true');
  ELSE
    -- A row can change again without its cursor moving on, so those at the mark are compared too.
    written := weir.store_by_key(b, format('(%1$s >= %2$L)', b.cursor, mark));
    -- Each update takes a row out of the old range, after which the two tables' tallies agree again.
    IF (seen.gained, seen.drift) IS DISTINCT FROM (0, 0) AND NOT weir.target_agrees(b, seen.progress) THEN
      PERFORM weir.report_step((b.model).name, 'looking for late rows');
      doubted := ((seen.gained, seen.drift) <> (coalesce((progress ->> 'doubted')::numeric, 0), 0))::integer;
      late := (weir.differences(b, weir.up_to(b, mark) || ' AND ' || weir.recent(b, progress))).condition;
    END IF;
    -- A late row wins only if the source has no later one of its key.
    IF late IS NOT NULL THEN
      written := written + weir.store_by_key(b, format('(%1$s) IN (SELECT %1$s FROM %2$s AS l WHERE %3$s)', weir.joined(b.keys), b.source, late));
    END IF;
  END IF;
  progress := weir.less_unread(seen.progress, CASE WHEN seen.progress ? 'count' AND seen.added > 0 THEN
    weir.unread(b, weir.beyond(b, mark) || ' AND ' || weir.up_to(b, seen.progress ->> 'mark'), seen.added,
                CASE WHEN mark IS NULL AND is_empty THEN written ELSE 0 END) END, doubted);
END
$$;

REVOKE ALL ON FUNCTION weir.report_step, weir.empty_table, weir.fetch, weir.insert_rows, weir.up_to, weir.beyond,
  weir.with_cursor, weir.recent, weir.reached, weir.survey, weir.ranges, weir.differences, weir.key_faults, weir.telling_columns,
  weir.store_by_key, weir.fill, weir.append_missing, weir.append_late, weir.unread, weir.less_unread, weir.append_rows,
  weir.target_agrees, weir.merge_rows FROM PUBLIC;


-- Ageing: old rows are replaced by their sums for each period and group.
--
-- A rolled-up row has its period's start as its time, and each grain's periods nest in the next one's.
-- So rolling up a second time, or together with late rows, is harmless.

-- From the coarsest to the finest.
CREATE FUNCTION weir.grains() RETURNS text[]
  LANGUAGE sql IMMUTABLE
  RETURN '{year,quarter,month,day,hour,minute}'::text[];

-- A table's columns in the form of a query's analysis.
CREATE FUNCTION weir.table_analysis(target regclass) RETURNS jsonb
  LANGUAGE sql STABLE
  RETURN (SELECT jsonb_build_object('columns', jsonb_agg(
            jsonb_build_object('name', attname, 'type', format_type(atttypid, atttypmod)) ORDER BY attnum))
          FROM pg_attribute WHERE attrelid = target AND attnum > 0 AND NOT attisdropped);

CREATE FUNCTION weir.checked_tiers(given text[], time_type text) RETURNS text[]
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET IntervalStyle = postgres AS $$
DECLARE
  tiers text[] := '{}';
  tier text;
  parts text[];
  previous text[];
BEGIN
  FOREACH tier IN ARRAY given LOOP
    parts := regexp_match(lower(tier), '^\s*([a-z]+)\s+after\s+(.*[a-z:].*|0)$');
    IF (parts[1] = ANY (weir.grains())) IS NOT TRUE OR parts[2]::interval < '0' THEN
      RAISE invalid_parameter_value USING MESSAGE = format('"%s" is not a tier', tier),
        HINT = 'Write one as in ''hour after 7 days'', with minute, hour, day, month, quarter or year.';
    ELSIF time_type = 'date' AND parts[1] IN ('minute', 'hour') THEN
      RAISE invalid_parameter_value USING MESSAGE = format('a date cannot be rolled up by the %s', parts[1]);
    ELSIF array_position(weir.grains(), parts[1]) >= array_position(weir.grains(), previous[1])
          OR parts[2]::interval <= previous[2]::interval THEN
      RAISE invalid_parameter_value USING MESSAGE = format('tier "%s" must be coarser and later than the one before', tier);
    END IF;
    tiers := tiers || format('%s after %s', parts[1], parts[2]::interval);
    previous := parts;
  END LOOP;
  RETURN tiers;
END
$$;

-- The measure that counts the source's rows.
CREATE FUNCTION weir.counter(ageing jsonb, analysis jsonb) RETURNS text
  LANGUAGE sql STABLE
  RETURN (SELECT min(name) FROM weir.columns_of(analysis) WHERE is_one AND ageing -> 'measures' ? name);

CREATE FUNCTION weir.checked_ageing(given jsonb, definition jsonb, analysis jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  names text[] := ARRAY(SELECT name FROM weir.columns_of(analysis));
  types jsonb := (SELECT jsonb_object_agg(name, type) FROM weir.columns_of(analysis));
  ageing jsonb := '{}';
  listed text[] := '{}';
  key text;
  stray text := (SELECT min(k) FROM jsonb_object_keys(given - '{time_column,tiers,group_by,measures,discard}'::text[]) AS k);
BEGIN
  IF stray IS NOT NULL THEN
    RAISE invalid_parameter_value USING MESSAGE = format('"%s" is not a key of ageing', stray),
      HINT = 'The keys are time_column, tiers, group_by, measures and discard.';
  ELSIF given ->> 'time_column' IS NULL OR given ->> 'tiers' IS NULL OR weir.terms(given -> 'measures') = '{}' THEN
    RAISE invalid_parameter_value USING MESSAGE = 'ageing needs a time_column, tiers and measures';
  ELSIF definition ? 'unique_key' THEN
    RAISE feature_not_supported USING MESSAGE = 'a model with a unique_key cannot be aged',
      DETAIL = 'A rolled-up row has no key.', HINT = 'Age a model that is built from it.';
  END IF;
  FOREACH key IN ARRAY '{group_by,measures,discard}'::text[] LOOP
    ageing := ageing || jsonb_build_object(key, weir.columns_named(weir.terms(given -> key), names));
    listed := listed || weir.texts(ageing -> key);
  END LOOP;
  listed := weir.columns_named((given ->> 'time_column') || listed, names);
  ageing := ageing || jsonb_build_object('time_column', listed[1],
    'tiers', weir.checked_tiers(weir.terms(given -> 'tiers'), types ->> listed[1]));
  stray := (SELECT min(name) FROM unnest(weir.texts(ageing -> 'measures')) AS name
            WHERE types ->> name !~ '^(integer|bigint|numeric[(][0-9,]*[)])$');
  IF types ->> listed[1] !~ '^(date|timestamp[a-z0-9() ]*)$' THEN
    RAISE datatype_mismatch USING MESSAGE = format('time_column "%s" must be a date or a timestamp', listed[1]);
  ELSIF stray IS NOT NULL THEN
    RAISE datatype_mismatch USING MESSAGE = format('measure "%s" has type %s, whose sums are not exact', stray, types ->> stray),
      HINT = 'A measure must be an integer, a bigint or a numeric(p, s).';
  ELSIF NOT names <@ listed THEN
    RAISE invalid_parameter_value USING
      MESSAGE = format('ageing does not say what becomes of %s', weir.joined(ARRAY(SELECT n FROM unnest(names) AS n WHERE n <> ALL (listed)))),
      HINT = 'Name each column in group_by, measures or discard.';
  ELSIF ageing -> 'measures' ? (definition ->> 'cursor_column') THEN
    RAISE invalid_parameter_value USING MESSAGE = 'the cursor cannot be a measure';
  ELSIF definition ->> 'mode' = 'append' AND weir.counter(ageing, analysis) IS NULL THEN
    RAISE invalid_parameter_value USING MESSAGE = 'an append model that is aged needs a measure that counts its rows',
      DETAIL = 'The count tells late rows from those that have been rolled up.',
      HINT = 'Add 1::bigint AS events to the query, and events to the measures.';
  END IF;
  RETURN ageing;
END
$$;

CREATE FUNCTION weir.install_ageing(caller regrole, aged regclass, given jsonb, cron text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  model weir.model_definitions := (SELECT m FROM weir.model_definitions m WHERE m.target = aged);
  state jsonb;
BEGIN
  IF NOT pg_has_role(caller, weir.owner_of(aged), 'USAGE') OR aged IS NULL THEN
    RAISE insufficient_privilege USING MESSAGE = format('must be owner of table "%s"', aged);
  ELSIF model.definition ->> 'mode' <> 'age' THEN
    PERFORM weir.install_models(caller, model.search_path, jsonb_build_array(
      model.definition - 'server' || jsonb_strip_nulls(jsonb_build_object('ageing', given, 'schedule', cron))), false);
    RETURN;
  END IF;
  PERFORM weir.lock_model(aged);
  state := weir.table_state(aged);
  model.target := aged;
  model.name := coalesce(model.name, aged::text);
  model.identity := state ->> 'identity';
  model.search_path := 'pg_catalog, pg_temp';
  model.time_zone := coalesce(model.time_zone, current_setting('TimeZone'));
  model.definition := jsonb_strip_nulls(jsonb_build_object('name', model.name, 'mode', 'age', 'retries', 2, 'schedule', cron,
    'ageing', weir.checked_ageing(given, '{}', weir.table_analysis(aged))));
  PERFORM weir.require_ageable(model, state), weir.require_groups(model), weir.store_model(model);
  UPDATE weir.model_definitions SET identity = model.identity WHERE target = aged;
  PERFORM weir.record('define ageing', aged, NULL, model.definition ->> 'ageing');
END
$$;

-- An append model keeps its lists of columns, by which it finds late rows among those rolled up.
CREATE FUNCTION weir.remove_ageing(caller regrole, aged regclass) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  model weir.model_definitions := weir.model_named(caller, aged::text);
BEGIN
  IF NOT model.definition ? 'ageing' THEN
    RAISE undefined_object USING MESSAGE = format('"%s" has no tiers', aged);
  END IF;
  PERFORM weir.lock_model(aged);
  IF model.definition ->> 'mode' = 'age' THEN
    DELETE FROM weir.model_definitions WHERE target = aged;
    DELETE FROM weir.model_runs WHERE target = aged;
    DELETE FROM weir.jobs WHERE name = 'model ' || model.name;
  ELSE
    UPDATE weir.model_definitions SET definition = CASE
      WHEN definition ->> 'mode' = 'append' AND (weir.table_state(aged) ->> 'progress')::jsonb ? 'horizons'
      THEN jsonb_set(definition, '{ageing,tiers}', '[]') ELSE definition - 'ageing' END
    WHERE target = aged;
  END IF;
  PERFORM weir.record('drop ageing', aged, NULL, NULL);
END
$$;

-- For a table that no model of this database fills.
CREATE FUNCTION weir.require_ageable(model weir.model_definitions, state jsonb) RETURNS void
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF NOT EXISTS (SELECT FROM weir.tables WHERE relation = model.target AND status = 'approved' AND identity = state ->> 'identity') THEN
    RAISE insufficient_privilege USING MESSAGE = format('foreign table "%s" is not approved', model.target),
      HINT = format('A member of weir_steward can run SELECT weir.approve(%L).', model.target);
  ELSIF EXISTS (SELECT FROM pg_inherits WHERE inhparent = model.target) THEN
    RAISE feature_not_supported USING MESSAGE = format('cannot age "%s", from which other tables inherit', model.target);
  ELSIF state ->> 'progress' IS NOT NULL THEN
    RAISE feature_not_supported USING MESSAGE = format('a model writes "%s", and must be given the tiers itself', model.target);
  END IF;
END
$$;

-- Each reader's totals stay the same only if all that decides which rows it sees is kept.
CREATE FUNCTION weir.require_groups(model weir.model_definitions) RETURNS void
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  lost text := (
    SELECT min(name) FROM (
      SELECT attname FROM weir.classification WHERE relation = model.target AND scopes_rows
      UNION SELECT unnest(attnames) FROM weir.row_policies WHERE relation = model.target) AS deciding (name)
    WHERE NOT model.definition #> '{ageing,group_by}' ? name);
BEGIN
  IF lost IS NOT NULL THEN
    RAISE object_not_in_prerequisite_state USING
      MESSAGE = format('column "%s" decides who sees a row, so ageing must group by it', lost);
  END IF;
END
$$;

-- A horizon never moves back, since what is rolled up stays so.
CREATE FUNCTION weir.with_horizons(b weir.build, stored jsonb) RETURNS weir.build
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  ageing jsonb := (b.model).definition -> 'ageing';
  time_type text := (SELECT type FROM weir.columns_of(b.analysis) WHERE name = ageing ->> 'time_column');
  tier text[];
BEGIN
  b.horizons := coalesce(stored, '{}');
  FOR tier IN SELECT string_to_array(one, ' after ') FROM unnest(weir.texts(ageing -> 'tiers')) AS one LOOP
    b.horizons := b.horizons || jsonb_build_object(tier[1], weir.fetch(b, format(
      'SELECT greatest(date_trunc(%L, now() - %L::interval)::%s, %L)', tier[1], tier[2], time_type, b.horizons ->> tier[1])) #> '{0,0}');
  END LOOP;
  IF b.horizons <> '{}' THEN
    b.detail := format('(%1$I >= %2$L OR %1$I IS NULL)', ageing ->> 'time_column', weir.fetch(b,
      (SELECT format('SELECT greatest(%s)', string_agg(format('%L::%s', value, time_type), ', ')) FROM jsonb_each_text(b.horizons))) #>> '{0,0}');
  END IF;
  RETURN b;
END
$$;

-- The start of the period that a time before the last horizon belongs to.
CREATE FUNCTION weir.period(b weir.build, moment text) RETURNS text
LANGUAGE sql STABLE BEGIN ATOMIC
  SELECT format('CASE %s END', string_agg(
    format(CASE c.type WHEN 'date' THEN 'WHEN %1$s < %2$L THEN date_trunc(%3$L, %1$s::timestamp)::date'
                       ELSE 'WHEN %1$s < %2$L THEN date_trunc(%3$L, %1$s)' END, moment, h.value, h.key),
    ' ' ORDER BY array_position(weir.grains(), h.key)))
  FROM jsonb_each_text(b.horizons) h, weir.columns_of(b.analysis) c
  WHERE c.name = (b.model).definition #>> '{ageing,time_column}';
END;

-- The sums of some rows for each period and group, under the columns' own names. `sign` is '' or '-'.
CREATE FUNCTION weir.totals(b weir.build, relation text, condition text, sign text = '') RETURNS text
LANGUAGE sql STABLE BEGIN ATOMIC
  SELECT format('SELECT %s FROM %s AS s WHERE %s GROUP BY %s',
    concat_ws(', ', format('%s AS %s', weir.period(b, moment), moment), groups,
              weir.joined(weir.texts(ageing -> 'measures'), sign || 'sum(%1$I) AS %1$I')),
    relation, condition, concat_ws(', ', '1', groups))
  FROM (SELECT (b.model).definition -> 'ageing') AS a (ageing),
       quote_ident(ageing ->> 'time_column') AS moment, weir.joined(weir.texts(ageing -> 'group_by')) AS groups;
END;

-- Such sums as rows of the target. Every column gets a value, so that no default fills one.
CREATE FUNCTION weir.as_rows(b weir.build, totals text) RETURNS text
LANGUAGE sql STABLE BEGIN ATOMIC
  SELECT format('SELECT %s FROM (%s) AS totals', string_agg(format(CASE WHEN (b.model).definition #> '{ageing,discard}' ? name
    THEN 'NULL::%2$s AS %1$I' ELSE '%1$I::%2$s' END, name, type), ', '), totals)
  FROM weir.columns_of(b.analysis);
END;

-- Some of the source's rows, as they would be once rolled up.
CREATE FUNCTION weir.aged_source(b weir.build, condition text) RETURNS text
  LANGUAGE sql STABLE
  RETURN format('(SELECT * FROM %s AS s WHERE %s AND %s UNION ALL %s)', b.source, condition, b.detail,
                weir.as_rows(b, weir.totals(b, b.source, format('%s AND NOT %s', condition, b.detail))));

-- Sums exactly the rows that it deletes, so rows that others write meanwhile are neither lost nor
-- counted twice. Gives the number of rows that it wrote.
CREATE FUNCTION weir.roll_up(b weir.build) RETURNS bigint
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  ageing jsonb := (b.model).definition -> 'ageing';
  moment text := quote_ident(ageing ->> 'time_column');
  kept text[] := (ageing ->> 'time_column') || weir.texts(ageing -> 'group_by') || weir.texts(ageing -> 'measures');
  state jsonb := weir.table_state(b.writer::regclass);
  unknown text[] := ARRAY(SELECT jsonb_array_elements(state -> 'fields') ->> 'name'
                          EXCEPT SELECT unnest(weir.texts(state -> 'declared')) ORDER BY 1);
  due text;
BEGIN
  PERFORM weir.report_step((b.model).name, 'rolling up');
  unknown := unknown || ARRAY(SELECT name FROM weir.columns_of(weir.table_analysis(b.writer::regclass))
                              EXCEPT SELECT name FROM weir.columns_of(b.analysis));
  IF unknown <> '{}' THEN
    RAISE object_not_in_prerequisite_state USING MESSAGE = format('rolling up would lose the values of %s', weir.joined(unknown)),
      HINT = 'Drop each such column from the Iceberg table, or name it in group_by, measures or discard.';
  ELSIF state ->> 'unwritable' IS NOT NULL THEN
    RAISE feature_not_supported USING MESSAGE = state ->> 'unwritable';
  END IF;
  b.session := b.session || '{"search_path": "pg_catalog, pg_temp"}';
  due := weir.ranges(moment, weir.fetch(b, format($sql$
    SELECT min(low), max(high), bool_or(n > 1 OR low <> start)
    FROM (SELECT %1$s AS start, min(%2$s) AS low, max(%2$s) AS high, count(*) AS n
          FROM %3$s WHERE NOT %4$s GROUP BY %5$s) AS groups
    GROUP BY date_trunc('day', start) ORDER BY 1$sql$,
    weir.period(b, moment), moment, b.writer, b.detail, concat_ws(', ', '1', weir.joined(weir.texts(ageing -> 'group_by'))))));
  IF due IS NULL THEN
    RETURN 0;
  END IF;
  RETURN weir.execute_as(b.session, format('WITH gone AS (DELETE FROM %s WHERE %s RETURNING %s) INSERT INTO %1$s (%4$s) %5$s',
    b.writer, due, weir.joined(kept), weir.joined(b.columns), weir.as_rows(b, weir.totals(b, 'gone', 'true')))) ->> 'count';
END
$$;

-- Rolled-up rows cannot be compared one by one, so this appends what the source's totals have gained
-- on the target's. That is sound only for a period from which the source has lost nothing. Gives the
-- number of the source's rows that it stands for, of which there should be `expected`.
CREATE FUNCTION weir.append_late_totals(b weir.build, old_rows text, recent text, expected numeric) RETURNS bigint
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  ageing jsonb := (b.model).definition -> 'ageing';
  moment text := quote_ident(ageing ->> 'time_column');
  groups text := weir.joined((ageing ->> 'time_column') || weir.texts(ageing -> 'group_by'));
  counter text := quote_ident(weir.counter(ageing, b.analysis));
  aged text;
  gains text;
  seen jsonb;
BEGIN
  aged := format('NOT %s AND %s >= ', b.detail, moment) || quote_literal(weir.fetch(b, format('SELECT %s FROM %s AS s WHERE NOT %s AND %s AND %s',
    weir.period(b, format('min(%s)', moment)), b.source, b.detail, old_rows, recent)) #>> '{0,0}');
  IF aged IS NULL THEN
    RETURN 0;
  END IF;
  gains := format($sql$
    SELECT *, min(%1$s) OVER (PARTITION BY %2$s) < 0 AS "weir.lost", max("weir.side") OVER (PARTITION BY %2$s) = 1 AS "weir.kept"
    FROM (SELECT %3$s, %4$s, max("weir.side") AS "weir.side"
          FROM (SELECT *, 1 AS "weir.side" FROM (%5$s) AS s UNION ALL SELECT *, 0 FROM (%6$s) AS t) AS sides GROUP BY %3$s) AS gains$sql$,
    counter, moment, groups, weir.joined(weir.texts(ageing -> 'measures'), 'sum(%1$I) AS %1$I'),
    weir.totals(b, b.source, aged || ' AND ' || old_rows), weir.totals(b, b.writer, aged, '-'));
  seen := weir.fetch(b, format(
    'SELECT coalesce(sum(%1$s) FILTER (WHERE NOT "weir.lost"), 0), bool_or("weir.lost" AND "weir.kept") FROM (%2$s) AS g', counter, gains)) -> 0;
  IF seen ->> 1 = 't' AND (seen ->> 0)::numeric < expected THEN
    RAISE object_not_in_prerequisite_state USING
      MESSAGE = 'cannot tell the source''s late rows from those that are rolled up',
      DETAIL = 'They belong to a period from which the source has since lost or changed rows.',
      HINT = 'Insert them into the target yourself, and give the model a lookback that ends before them.';
  ELSIF (seen ->> 0)::numeric > 0 THEN
    PERFORM weir.insert_rows(b, format('(%s)', weir.as_rows(b,
      format('SELECT * FROM (%s) AS g WHERE %s > 0 AND NOT "weir.lost"', gains, counter))), 'true');
  END IF;
  RETURN (seen ->> 0)::numeric;
END
$$;

REVOKE ALL ON FUNCTION weir.grains, weir.table_analysis, weir.checked_tiers, weir.counter, weir.checked_ageing,
  weir.install_ageing, weir.remove_ageing, weir.require_ageable, weir.require_groups, weir.with_horizons, weir.period,
  weir.totals, weir.as_rows, weir.aged_source, weir.roll_up, weir.append_late_totals FROM PUBLIC;


-- Running models. weir.run (src/pg/models/run.rs) takes the locks and commits, and calls these in turn.

-- Changes when the rows do. NULL if that cannot be told.
CREATE FUNCTION weir.source_version(session jsonb, source regclass, columns text[], quickly boolean) RETURNS text
  LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'source_version_wrapper';
-- Puts it in the transaction's snapshot. The commit fails if another run's has replaced `former`.
CREATE FUNCTION weir.store_progress(target regclass, identity text, former text, progress text) RETURNS void
  LANGUAGE c AS 'MODULE_PATHNAME', 'store_progress_wrapper';

-- Equal versions give equal results. It is taken before the rows are read. A quick one reads no large
-- table, and may be missing or change where a full one would not.
CREATE FUNCTION weir.inputs_version(b weir.build, quickly boolean) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  version text := concat(b.analysis ->> 'signature', (b.model).definition -> 'ageing', (b.model).definition -> 'lookback', b.keys,
                         (SELECT string_agg(enumlabel, ',' ORDER BY oid) FROM pg_enum));
  input record;
BEGIN
  IF NOT b.analysis @> '{"is_repeatable": true}' OR b.session @> '{"allow_masked": true}' OR b.session @> '{"allow_filtered": true}' THEN
    RETURN NULL;
  END IF;
  PERFORM weir.report_step((b.model).name, 'looking for changes');
  -- Whether a table has changed is only for those who may read it.
  PERFORM weir.fetch(b, format('SELECT FROM %s AS s LIMIT 0', b.source));
  FOR input IN
    SELECT f AS relation, coalesce(r.columns, '{}') AS columns, c.relkind, c.relowner, c.relforcerowsecurity
    FROM jsonb_to_recordset(b.analysis -> 'relations') AS r (relation oid, columns text[]), weir.family(r.relation) f
    JOIN pg_class c ON c.oid = f WHERE c.relkind NOT IN ('v', 'p') ORDER BY 1
  LOOP
    version := version || ' ' || CASE
      WHEN input.relation IN (TABLE weir.foreign_tables) THEN weir.source_version(b.session, input.relation, input.columns, quickly)
      WHEN quickly AND (input.relkind = 'f' OR pg_relation_size(input.relation) > 4 * 2 ^ 20) THEN NULL
      -- As the table's owner, since the model's may have only a view of it.
      WHEN input.relkind IN ('r', 'm') AND NOT input.relforcerowsecurity AND has_table_privilege(input.relowner, input.relation, 'SELECT') THEN
        weir.execute_as(weir.model_session(input.relowner, b.model) || '{"search_path": "pg_catalog, pg_temp"}', format(
          'SELECT count(*), sum(hash_record_extended(ROW(xmin, cmin, ctid), 0)) FROM ONLY %s', input.relation)) ->> 'rows'
      WHEN input.relkind = 'f' AND has_table_privilege(weir.owner_of((b.model).target), input.relation, 'SELECT') THEN
        weir.fetch(b, format('SELECT count(*), sum(hashtextextended(ROW(%s)::text COLLATE "C", 0)) FROM ONLY %s',
          weir.joined(input.columns), input.relation))::text
    END;
    EXIT WHEN version IS NULL;
  END LOOP;
  RETURN md5(version);
END
$$;

-- Lets the run's statements use a table that awaits review, as long as it is this very table.
CREATE FUNCTION weir.opening(session jsonb, relation regclass, identity text, state jsonb) RETURNS jsonb
  LANGUAGE sql STABLE
  RETURN jsonb_set(session, '{open}', session -> 'open' || jsonb_build_object(
    'relation', relation::oid::bigint, 'identity', identity, 'fields', coalesce(state -> 'fields', '[]')));

-- Whether Iceberg can widen a column from one type to the other.
CREATE FUNCTION weir.widens(narrow text, wide text) RETURNS boolean
  LANGUAGE sql IMMUTABLE
  RETURN (narrow, wide) IN (('integer', 'bigint'), ('real', 'double precision')) OR coalesce(
    substring(narrow FROM '^numeric.*,([0-9]+)[)]$') = substring(wide FROM '^numeric.*,([0-9]+)[)]$')
    AND substring(narrow FROM '[0-9]+')::int < substring(wide FROM '[0-9]+')::int, false);

-- Gives a foreign table over the target the query's columns, and says whether it now has them all.
CREATE FUNCTION weir.reshape(b weir.build, relation regclass, may_add boolean, may_drop boolean) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
DECLARE
  model weir.model_definitions := b.model;
  missing text[] := ARRAY(SELECT name FROM weir.columns_of(b.analysis) EXCEPT SELECT name FROM weir.columns_of(weir.table_analysis(relation)));
  pair record;
  actions text[] := '{}';
  action text;
BEGIN
  -- Those that the Iceberg table has already come with its types, and are then compared like any other.
  IF may_add AND missing <> '{}' THEN
    PERFORM weir.execute_as(b.session, format('ALTER FOREIGN TABLE %s ADD COLUMN %I %s', relation, key, value))
    FROM jsonb_each_text(weir.table_state(relation) -> 'types') WHERE key = ANY (missing);
  END IF;
  FOR pair IN
    SELECT name, wanted.type AS wanted, stored.type AS stored
    FROM weir.columns_of(b.analysis) WITH ORDINALITY AS wanted FULL JOIN weir.columns_of(weir.table_analysis(relation)) AS stored USING (name)
    WHERE wanted.type IS DISTINCT FROM stored.type ORDER BY wanted.ordinality
  LOOP
    CONTINUE WHEN pair.stored IS NULL AND NOT may_add;
    IF pair.stored IS NULL THEN
      actions := actions || format('ADD COLUMN %I %s', pair.name, pair.wanted);
    ELSIF weir.widens(pair.stored, pair.wanted) THEN
      actions := actions || format('ALTER COLUMN %I TYPE %s', pair.name, pair.wanted);
    ELSIF weir.widens(pair.wanted, pair.stored) OR pair.wanted IS NULL AND NOT may_drop THEN
      CONTINUE;
    ELSIF may_drop THEN
      actions := actions || format('DROP COLUMN %I', pair.name) || array_remove(ARRAY['ADD COLUMN ' || quote_ident(pair.name) || ' ' || pair.wanted], NULL);
    ELSE
      RAISE datatype_mismatch USING
        MESSAGE = format('column "%s" is stored as %s, and the query now gives %s', pair.name, pair.stored, pair.wanted),
        HINT = format('Cast it in the query, or rebuild the table with CALL weir.run(%L, full_refresh => true).', model.name);
    END IF;
  END LOOP;
  -- An Iceberg table cannot be without a column, even for a moment.
  IF (SELECT count(*) FROM unnest(actions) AS a WHERE a LIKE 'DROP %') = (SELECT count(*) FROM weir.columns_of(weir.table_analysis(relation))) THEN
    actions := ARRAY['ADD COLUMN weir_spare integer'] || actions || ARRAY['DROP COLUMN weir_spare'];
  END IF;
  FOREACH action IN ARRAY actions LOOP
    PERFORM weir.execute_as(b.session, format('ALTER FOREIGN TABLE %s %s', relation, action));
    UPDATE weir.model_definitions SET needs_scan = true WHERE target = model.target;
  END LOOP;
  RETURN may_add OR missing = '{}';
END
$$;

-- Makes the target hold the query's columns, and gives the foreign table to write through. A column
-- that the source has gained stays out of an approved table, and so out of SELECT *, until it is
-- approved itself. Till then a second foreign table, which the run drops again, has it.
CREATE FUNCTION weir.evolve(b weir.build, may_drop boolean) RETURNS regclass
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
DECLARE
  model weir.model_definitions := b.model;
  is_approved boolean := EXISTS (SELECT FROM weir.tables WHERE relation = model.target AND status = 'approved');
  writer text := format('weir.model_writer_%s', model.target::oid);
BEGIN
  IF weir.reshape(b, model.target, NOT is_approved, may_drop) THEN
    RETURN model.target;
  END IF;
  EXECUTE (
    SELECT format('CREATE FOREIGN TABLE %1$s () SERVER %2$I OPTIONS (%3$s); ALTER FOREIGN TABLE %1$s OWNER TO %4$s', writer, min(srvname),
      string_agg(format('%s %L', option_name, option_value), ', '), weir.owner_of(model.target))
    FROM pg_foreign_table t JOIN pg_foreign_server s ON s.oid = t.ftserver, pg_options_to_table(t.ftoptions)
    WHERE t.ftrelid = model.target AND option_name IN ('schema_name', 'table_name'));
  INSERT INTO weir.managed_tables VALUES (writer::regclass, model.identity);
  PERFORM weir.execute_as(b.session, (
    SELECT format('ALTER FOREIGN TABLE %s %s', writer, string_agg(format('ADD COLUMN %I %s', name, type), ', '))
    FROM weir.columns_of(weir.table_analysis(model.target))));
  PERFORM weir.reshape(b, writer::regclass, true, may_drop);
  RETURN writer::regclass;
END
$$;

-- Reads the query as it stands today. The owner's upstream targets hold only what the owner has read,
-- so they need no review until a steward has decided on them.
CREATE FUNCTION weir.begin_build(model weir.model_definitions) RETURNS weir.build
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  b weir.build;
  upstream weir.model_definitions;
  doubts_scales boolean;
BEGIN
  b.model := model;
  b.session := weir.model_session(weir.owner_of(model.target), model);
  b.keys := weir.texts(model.definition -> 'unique_key');
  b.writer := model.target;
  IF model.definition ->> 'mode' = 'age' THEN
    b.analysis := weir.table_analysis(model.target);
    b.columns := ARRAY(SELECT name FROM weir.columns_of(b.analysis));
    RETURN b;
  END IF;
  b.analysis := weir.analyse_query(b.session, model.definition ->> 'query');
  b.session := b.session || jsonb_build_object('row_security', b.analysis -> 'needs_row_security');
  -- Another wrapper's server may compute from more digits than its foreign table declares.
  doubts_scales := EXISTS (SELECT source FROM weir.inputs_of(b.analysis) JOIN pg_foreign_table ON ftrelid = source EXCEPT TABLE weir.foreign_tables);
  SELECT array_agg(name), format('(SELECT %s FROM (%s) AS q)', string_agg(format('%s AS %I', CASE
      WHEN may_round OR doubts_scales AND needs_cast AND type ~ '^numeric.*[)]$' THEN weir.exact_cast(name, type)
      WHEN needs_cast THEN format('%I::%s', name, type) ELSE quote_ident(name) END, name), ', '), b.analysis ->> 'deparsed')
  INTO b.columns, b.source FROM weir.columns_of(b.analysis);
  PERFORM weir.columns_named(b.keys, b.columns),
          weir.columns_named(array_remove(ARRAY[model.definition ->> 'cursor_column'], NULL), b.columns),
          weir.check_cursor(model.definition, b.analysis), weir.follow_inputs(model, b.analysis, false);
  FOR upstream IN
    SELECT m.* FROM weir.model_inputs i JOIN weir.model_definitions m ON m.target = i.source
    WHERE i.target = model.target AND i.kind = 'reads' AND m.definition ->> 'mode' <> 'age'
      AND weir.owner_of(m.target) = weir.owner_of(model.target) AND m.filled_by = weir.owner_of(model.target)
      AND NOT EXISTS (SELECT FROM weir.tables WHERE relation = m.target AND status <> 'pending')
  LOOP
    IF upstream.target = model.target THEN
      RAISE invalid_recursion USING MESSAGE = 'it depends on itself';
    END IF;
    b.session := weir.opening(b.session, upstream.target, upstream.identity, weir.table_state(upstream.target));
  END LOOP;
  RETURN b;
END
$$;

-- The stored progress, without whatever does not hold for today's definition and target.
CREATE FUNCTION weir.usable_progress(b weir.build, progress jsonb, held jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  definition jsonb := (b.model).definition;
  formula text := md5(concat(definition -> 'query', definition -> 'mode', b.keys, b.tally));
  clock jsonb := jsonb_build_array(definition #> '{ageing,time_column}', (b.model).time_zone);
BEGIN
  IF progress ? 'horizons' AND definition ->> 'mode' <> 'replace' AND progress -> 'clock' <> clock THEN
    RAISE object_not_in_prerequisite_state USING
      MESSAGE = format('its table has been rolled up by column "%s" in time zone %s', progress #>> '{clock,0}', progress #>> '{clock,1}'),
      HINT = format('Define its ageing so again, or rebuild the table with CALL weir.run(%L, full_refresh => true).', (b.model).name);
  END IF;
  IF progress -> 'cursor' IS DISTINCT FROM jsonb_build_array(b.cursor, b.cursor_type, definition -> 'mode')
     OR definition ->> 'mode' = 'merge' AND progress ->> 'formula' <> formula THEN
    progress := progress - '{mark,earlier,reached,count,checksum,inputs}'::text[];
  ELSIF (progress ->> 'formula', progress -> 'held') IS DISTINCT FROM (formula, held) THEN
    progress := progress - '{count,checksum,inputs}'::text[];
  END IF;
  -- Rows that were stored before a column came hold NULL in it.
  RETURN progress || jsonb_build_object('version', 1, 'formula', formula, 'clock', clock,
    'owner', pg_get_userbyid(weir.owner_of((b.model).target)), 'cursor', jsonb_build_array(b.cursor, b.cursor_type, definition -> 'mode'),
    'comparable', CASE definition ->> 'mode' WHEN 'append' THEN ARRAY(
      SELECT name FROM unnest(weir.telling_columns(b)) AS name WHERE coalesce(nullif(progress -> 'comparable', 'null') ? name, true)) END);
END
$$;

-- Loads by the model's mode. `written` is NULL if the target is as it was.
CREATE FUNCTION weir.load(b weir.build, is_empty boolean, INOUT progress jsonb, OUT written bigint)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  mode text := (b.model).definition ->> 'mode';
  by_cursor boolean := EXISTS (SELECT FROM weir.columns_of(b.analysis) WHERE quote_ident(name) = b.cursor AND NOT spans_rows);
  inputs text := weir.inputs_version(b, by_cursor);
BEGIN
  IF inputs = progress ->> 'inputs' THEN
    RETURN;
  ELSIF mode = 'append' THEN
    SELECT * INTO progress, written FROM weir.append_rows(b, is_empty, progress);
  ELSIF by_cursor THEN
    SELECT * INTO progress, written FROM weir.merge_rows(b, is_empty, progress);
  ELSIF mode = 'merge' AND NOT is_empty THEN
    written := weir.store_by_key(b, 'true');
  ELSE
    IF NOT is_empty THEN
      PERFORM weir.empty_table((b.model).target, (b.model).identity);
    END IF;
    written := weir.fill(b, 'true');
  END IF;
  progress := progress || jsonb_build_object('inputs', inputs);
  IF written = 0 AND (is_empty OR mode <> 'replace') THEN
    written := NULL;
  END IF;
END
$$;

-- Brings one model up to date, in the caller's transaction and so in one snapshot. `written` is NULL
-- if there was nothing to do.
CREATE FUNCTION weir.build_model(model weir.model_definitions, full_refresh boolean, OUT written bigint, OUT outcome text)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  mode text := model.definition ->> 'mode';
  b weir.build := weir.begin_build(model);
  state jsonb := weir.table_state(model.target);
  former text := state ->> 'progress';
  progress jsonb := coalesce(former, '{}');
  is_stewards boolean := pg_has_role(weir.owner_of(model.target), 'weir_steward', 'USAGE');
  counting text;
  held jsonb;
  rolled bigint := 0;
  field_count integer := jsonb_array_length(state -> 'fields');
BEGIN
  IF state ->> 'identity' IS DISTINCT FROM model.identity THEN
    RAISE object_not_in_prerequisite_state USING MESSAGE = 'its Iceberg table has been dropped or replaced',
      HINT = 'Drop the model, and define it again.';
  ELSIF progress -> 'version' <> '1' THEN
    RAISE feature_not_supported USING MESSAGE = 'a later release of Weir has written its table';
  ELSIF EXISTS (SELECT FROM weir.tables WHERE relation = model.target AND status = 'denied') THEN
    RAISE insufficient_privilege USING MESSAGE = 'its table was denied in review';
  ELSIF mode <> 'age' AND NOT is_stewards AND model.filled_by <> weir.owner_of(model.target) THEN
    RAISE insufficient_privilege USING MESSAGE = 'its table holds rows that a former owner read',
      DETAIL = 'A run would let the new owner read them without a review.',
      HINT = 'A steward who may act as the new owner can consent by defining the model again.';
  END IF;
  IF model.definition ? 'ageing' THEN
    PERFORM weir.checked_ageing(model.definition -> 'ageing', model.definition, b.analysis), weir.require_groups(model);
  END IF;
  IF mode = 'age' THEN
    PERFORM weir.require_ageable(model, state);
    -- Any other owner could learn hidden values from which rows merge, so it is held to its own policy.
    IF is_stewards THEN
      b.session := weir.opening(b.session, model.target, model.identity, state);
    END IF;
    b := weir.with_horizons(b, NULL);
    written := CASE WHEN b.detail IS NOT NULL THEN nullif(weir.roll_up(b), 0) END;
    outcome := coalesce('rolled up into ' || written || ' rows', 'nothing to roll up');
    RETURN;
  END IF;

  b.writer := weir.evolve(b, full_refresh OR mode = 'replace');
  IF b.writer <> model.target::text OR (SELECT needs_scan FROM weir.model_definitions WHERE target = model.target) THEN
    state := weir.table_state(b.writer::regclass);
  END IF;
  b.session := weir.opening(b.session, b.writer::regclass, model.identity, state);
  counting := format('SELECT count(*) FROM %s', b.writer);
  held := weir.fetch(b, counting) #> '{0,0}';
  IF model.checked -> 'run' = progress -> 'run' THEN
    progress := model.checked;
  END IF;
  IF full_refresh AND held <> '"0"' THEN
    PERFORM weir.empty_table(model.target, model.identity);
    held := '"0"';
  END IF;
  IF held = '"0"' AND (full_refresh OR progress -> 'held' IS DISTINCT FROM held) THEN
    progress := '{}' || CASE WHEN NOT full_refresh THEN jsonb_build_object('run', progress -> 'run') ELSE '{}' END;
  END IF;
  IF model.definition ? 'cursor_column' THEN
    b := weir.with_cursor(b);
  END IF;
  progress := weir.usable_progress(b, progress, held);
  IF model.definition ? 'ageing' THEN
    b := weir.with_horizons(b, CASE WHEN mode = 'append' THEN progress -> 'horizons' END);
  END IF;

  SELECT * INTO progress, written FROM weir.load(b, held = '"0"', progress);
  IF b.detail IS NOT NULL AND (written IS NOT NULL OR b.horizons IS DISTINCT FROM progress -> 'horizons') THEN
    rolled := weir.roll_up(b);
  END IF;
  progress := progress - 'horizons' || CASE WHEN b.detail IS NOT NULL THEN jsonb_build_object('horizons', b.horizons) ELSE '{}' END;
  IF written IS NOT NULL OR rolled > 0 OR full_refresh OR former IS NULL THEN
    written := coalesce(written, 0);
    progress := progress || jsonb_build_object('run', gen_random_uuid(), 'held', weir.fetch(b, counting) #> '{0,0}');
    PERFORM weir.store_progress(model.target, model.identity, former, progress::text);
  ELSE
    progress := progress || jsonb_build_object('held', held);
  END IF;
  outcome := concat_ws('; ', CASE WHEN written IS NULL THEN 'nothing new' END, 'up to ' || b.cursor || ' = ' || (progress ->> 'mark'),
                       'rolled up into ' || nullif(rolled, 0) || ' rows');
  IF b.writer <> model.target::text THEN
    EXECUTE format('DROP FOREIGN TABLE %s', b.writer);
  END IF;

  -- A review of an empty table or column has seen nothing. One that is still to come takes its own sample.
  UPDATE weir.model_definitions
  SET checked = progress, filled_by = weir.owner_of(target), needs_scan = needs_scan OR jsonb_array_length(state -> 'fields') > field_count
  WHERE target = model.target RETURNING * INTO model;
  IF model.needs_scan AND (written > 0 OR jsonb_array_length(state -> 'fields') > field_count) THEN
    IF EXISTS (SELECT FROM weir.tables WHERE relation = model.target AND identity IS NOT NULL) THEN
      PERFORM weir.merge_scan(model.target, 'contents');
    END IF;
    UPDATE weir.model_definitions SET needs_scan = written > 0 IS NOT TRUE WHERE target = model.target;
  END IF;
  PERFORM weir.report_step(model.name, 'committing');
END
$$;

-- A new run's id with each model to build, the named one last.
CREATE FUNCTION weir.plan_run(caller regrole, wanted text) RETURNS TABLE (run_id bigint, target oid)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  needs jsonb := weir.upstream_models(caller, ARRAY[(weir.model_named(caller, wanted)).target]);
BEGIN
  run_id := nextval('weir.run_ids');
  RETURN QUERY SELECT run_id, m.target::oid
  FROM unnest(weir.build_order(needs)) WITH ORDINALITY AS planned (name, n) JOIN weir.model_definitions m USING (name) ORDER BY n;
END
$$;

-- Says whether to build the model. A column that must close does so here, in a transaction
-- before its rows', because a REST catalog commits before Postgres does.
CREATE FUNCTION weir.begin_run(run bigint, model regclass, step integer, steps integer) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  stored weir.model_definitions := (SELECT m FROM weir.model_definitions m WHERE m.target = model);
  obstacle text := (
    SELECT min(m.name) FROM weir.model_inputs i JOIN weir.model_runs r ON (r.run_id, r.target) = (run, i.source)
    JOIN weir.model_definitions m ON m.target = i.source WHERE i.target = model AND r.state IN ('failed', 'blocked'));
BEGIN
  IF stored.target IS NULL THEN
    RAISE undefined_object USING MESSAGE = 'a model was dropped during the run';
  END IF;
  UPDATE weir.model_runs SET state = 'interrupted' WHERE target = model AND state = 'running';
  DELETE FROM weir.model_runs WHERE target = model
    AND run_id <= (SELECT run_id FROM weir.model_runs WHERE target = model ORDER BY run_id DESC OFFSET 999 LIMIT 1);
  INSERT INTO weir.model_runs (run_id, target, step, steps, state) VALUES (run, model, step, steps, 'running');
  IF obstacle IS NOT NULL THEN
    UPDATE weir.model_runs SET state = 'blocked', finished_at = started_at, outcome = format('%s was not built', obstacle)
    WHERE (target, run_id) = (model, run);
    UPDATE weir.model_definitions SET failing = true WHERE target = model;
    RETURN false;
  END IF;
  BEGIN
    IF stored.definition ? 'query' THEN
      PERFORM weir.follow_inputs(stored, weir.analyse_query(weir.model_session(weir.owner_of(model), stored), stored.definition ->> 'query'), false);
    END IF;
  EXCEPTION WHEN OTHERS THEN
    -- The attempt meets the same error, and records it.
    PERFORM weir.error_position();
  END;
  RETURN true;
END
$$;

-- Says whether to try again. Bad SQL, a refusal and an unmet need would only fail the same way.
CREATE FUNCTION weir.fail_attempt(run bigint, model regclass, attempt integer, cause jsonb) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  again boolean := cause ->> 'sqlstate' !~ '^(42|0A|21|55000)'
    AND attempt <= (SELECT (definition ->> 'retries')::integer FROM weir.model_definitions WHERE target = model);
BEGIN
  -- The row must fit a page.
  cause := (SELECT jsonb_object_agg(key, left(value, 600)) FROM jsonb_each_text(cause));
  UPDATE weir.model_runs
  SET attempts = attempt, failure = cause, state = CASE WHEN again THEN 'running' ELSE 'failed' END,
      finished_at = CASE WHEN again IS NOT TRUE THEN clock_timestamp() END
  WHERE (target, run_id) = (model, run);
  UPDATE weir.model_definitions SET failing = true WHERE target = model AND again IS NOT TRUE;
  RETURN again IS TRUE;
END
$$;

-- Gives the error, if there is one.
CREATE FUNCTION weir.attempt(run bigint, model regclass, attempt integer, full_refresh boolean) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  built record;
  details text;
  advice text;
BEGIN
  built := weir.build_model((SELECT m FROM weir.model_definitions m WHERE m.target = model), full_refresh);
  UPDATE weir.model_runs
  SET state = CASE WHEN built.written IS NULL THEN 'skipped' ELSE 'succeeded' END, rows = coalesce(built.written, 0),
      outcome = coalesce(nullif(built.outcome, ''), 'built'), attempts = attempt, failure = NULL, finished_at = clock_timestamp()
  WHERE (target, run_id) = (model, run);
  UPDATE weir.model_definitions
  SET failing = false, succeeded_at = clock_timestamp(), changed_at = CASE WHEN built.written IS NULL THEN changed_at ELSE clock_timestamp() END
  WHERE target = model;
  RETURN NULL;
EXCEPTION WHEN OTHERS THEN
  GET STACKED DIAGNOSTICS details = PG_EXCEPTION_DETAIL, advice = PG_EXCEPTION_HINT;
  PERFORM weir.error_position();
  RETURN jsonb_build_object('sqlstate', SQLSTATE, 'message', SQLERRM, 'detail', nullif(details, ''), 'hint', nullif(advice, ''));
END
$$;

CREATE FUNCTION weir.end_run(run bigint) RETURNS void
LANGUAGE sql BEGIN ATOMIC
  SELECT weir.raise_failure((
    SELECT r.failure || jsonb_build_object('model', m.name) FROM weir.model_runs r JOIN weir.model_definitions m USING (target)
    WHERE r.run_id = run AND r.state = 'failed' ORDER BY r.step LIMIT 1));
END;

REVOKE ALL ON FUNCTION weir.source_version, weir.store_progress, weir.inputs_version, weir.opening, weir.widens, weir.reshape,
  weir.evolve, weir.begin_build, weir.usable_progress, weir.load, weir.build_model, weir.plan_run, weir.begin_run, weir.fail_attempt,
  weir.attempt, weir.end_run FROM PUBLIC;

-- A procedure with a search path of its own could not commit. It looks up no name as its caller.
CREATE PROCEDURE weir.run(name text, full_refresh boolean = false)
  LANGUAGE c AS 'MODULE_PATHNAME', 'run_model_wrapper';
COMMENT ON PROCEDURE weir.run IS 'Brings a model up to date, after those that it is built from';


-- The catalogue: what people say about tables, and the list of tables. Every role may read all of it,
-- so nothing here may hold a value from a table, a literal from a statement, or a key of a JSON value.

CREATE TABLE weir.glossary (
  term text PRIMARY KEY,
  definition text NOT NULL,
  synonyms text[] NOT NULL,
  -- Matches a question that uses the term or a synonym, which then gains `words`.
  mentioned tsquery,
  words tsvector NOT NULL
);
CREATE UNIQUE INDEX ON weir.glossary (lower(term));

CREATE TABLE weir.annotations (
  relation regclass PRIMARY KEY,
  owner text,
  tags text[] NOT NULL DEFAULT '{}',
  terms text[] NOT NULL DEFAULT '{}',
  notes text,
  sample_rate double precision,
  stale_after interval
);

SELECT pg_extension_config_dump('weir.glossary', '');
SELECT pg_extension_config_dump('weir.annotations', 'WHERE relation IN (SELECT oid FROM pg_catalog.pg_class)');

-- Partitions are left to weir.catalogue to hide, since nothing tells an event trigger of a detachment.
CREATE VIEW weir.listed_relations AS
  SELECT c.oid AS relation, n.nspname, c.relname, c.relkind, c.relowner, c.relispartition
  FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
  WHERE c.relkind IN ('r', 'p', 'f', 'v', 'm') AND c.relpersistence <> 't'
    AND n.nspname NOT IN ('pg_catalog', 'information_schema', 'weir')
    AND n.nspname NOT IN (SELECT view_schema FROM weir.view_schemas);

-- For SQL as Postgres prints it, which has no comments and only one way to quote.
CREATE FUNCTION weir.without_literals(printed text) RETURNS text
LANGUAGE sql IMMUTABLE STRICT PARALLEL SAFE BEGIN ATOMIC
  SELECT string_agg(CASE WHEN token[1] ~ '^[''0-9]' THEN '?' ELSE token[1] END, '' ORDER BY number)
  FROM regexp_matches(printed, $$(?:'[^']*')+|[0-9][0-9.]*(?:[eE][-+]?[0-9]+)?|"[^"]*"|[A-Za-z_][A-Za-z0-9_$]*|[^'"A-Za-z0-9_]+$$, 'g')
       WITH ORDINALITY AS tokens (token, number);
END;

CREATE VIEW weir.catalogue_models AS
  SELECT target AS relation, weir.without_literals(deparsed) AS sql, succeeded_at, failing
  FROM weir.model_definitions WHERE deparsed IS NOT NULL;

-- A masking view has the review of its table.
CREATE VIEW weir.catalogue AS
  SELECT l.relation::regclass, format('%I.%I', l.nspname, l.relname) COLLATE "default" AS name,
         CASE WHEN m.relation IS NOT NULL THEN 'model'
              WHEN w.fdwname = 'weir_iceberg' THEN 'Iceberg table'
              WHEN w.fdwname = 'weir_clickhouse' THEN 'ClickHouse table'
              WHEN l.relkind = 'f' THEN 'foreign table'
              WHEN masked.relation IS NOT NULL THEN 'masking view'
              WHEN l.relkind = 'v' THEN 'view'
              WHEN l.relkind = 'm' THEN 'materialised view'
              ELSE 'table' END AS kind,
         d.description COLLATE "default", coalesce(a.owner, pg_get_userbyid(l.relowner)::text COLLATE "default") AS owner,
         coalesce(a.tags, '{}') AS tags, coalesce(a.terms, '{}') AS terms, a.notes,
         coalesce(t.status::text, masked.status::text, CASE w.fdwhandler WHEN 'weir.handler'::regproc THEN 'pending' END) AS status,
         m.relation IS NOT NULL OR l.relkind IN ('v', 'm') AND masked.relation IS NULL AS has_sql,
         t.masking_view
  FROM weir.listed_relations l
  LEFT JOIN pg_description d ON (d.objoid, d.classoid, d.objsubid) = (l.relation, 'pg_class'::regclass, 0)
  LEFT JOIN weir.annotations a ON a.relation = l.relation
  LEFT JOIN weir.tables t ON t.relation = l.relation
  LEFT JOIN weir.tables masked ON masked.masking_view = l.relation
  LEFT JOIN weir.catalogue_models m ON m.relation = l.relation
  LEFT JOIN (pg_foreign_table f JOIN pg_foreign_server s ON s.oid = f.ftserver
             JOIN pg_foreign_data_wrapper w ON w.oid = s.srvfdw) ON f.ftrelid = l.relation
  WHERE NOT l.relispartition;
CREATE INDEX ON weir.tables (masking_view) WHERE masking_view IS NOT NULL;
COMMENT ON VIEW weir.catalogue IS 'Every table and view, with what people have said about it';

-- A proposed class comes from the table's values, so it shows only once a steward has approved it.
CREATE VIEW weir.catalogue_columns WITH (security_barrier) AS
  SELECT a.attrelid::regclass AS relation, a.attnum AS number, a.attname::text COLLATE "default" AS name,
         format_type(a.atttypid, a.atttypmod) AS type, col_description(a.attrelid, a.attnum) AS description,
         CASE WHEN t.relation IS NOT NULL THEN coalesce(c.status::text, 'pending') END AS status,
         CASE c.status WHEN 'approved' THEN nullif(c.class, 'none') END AS class,
         CASE c.status WHEN 'approved' THEN nullif(c.mask, 'none') END AS mask,
         c.status = 'approved' AND c.scopes_rows AS scopes_rows
  FROM pg_attribute a
  LEFT JOIN LATERAL (SELECT relation FROM weir.tables WHERE relation = a.attrelid OR masking_view = a.attrelid LIMIT 1) t ON true
  LEFT JOIN weir.classification c ON (c.relation, c.attname, c.path) = (t.relation, a.attname, '{}')
  WHERE a.attnum > 0 AND NOT a.attisdropped;

CREATE VIEW weir.catalogue_lineage AS
  SELECT r.ev_class::regclass AS target, d.refobjid::regclass AS source
  FROM pg_rewrite r JOIN pg_depend d ON (d.classid, d.objid) = ('pg_rewrite'::regclass, r.oid)
  WHERE r.ev_type = '1' AND d.refclassid = 'pg_class'::regclass AND d.refobjid <> r.ev_class
  UNION
  SELECT target, source FROM weir.lineage WHERE target_column IS NULL AND source <> target;

GRANT SELECT ON weir.glossary, weir.annotations, weir.listed_relations, weir.catalogue_models, weir.catalogue,
  weir.catalogue_columns, weir.catalogue_lineage TO PUBLIC;

CREATE FUNCTION weir.find_table(name text, schemas name[]) RETURNS regclass
LANGUAGE plpgsql STABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  parts name[] := parse_ident(name);
  named regclass[];
BEGIN
  named := ARRAY(
    SELECT relation FROM weir.listed_relations
    WHERE relname = parts[cardinality(parts)] AND (cardinality(parts) = 1 OR ARRAY[nspname, relname] = parts)
    ORDER BY array_position(schemas, nspname) FETCH FIRST ROW WITH TIES);
  IF cardinality(named) = 0 THEN
    RAISE undefined_table USING
      MESSAGE = format('table "%s" is not in the catalogue', name),
      HINT = format('Look for it with SELECT * FROM weir.search(%L).', name);
  ELSIF cardinality(named) > 1 THEN
    RAISE ambiguous_alias USING
      MESSAGE = format('table name "%s" is ambiguous', name),
      HINT = format('Write its schema too, as in %s.', array_to_string(named[:3], ' or '));
  END IF;
  RETURN named[1];
END
$$;

CREATE FUNCTION weir.table_named(name text) RETURNS regclass
  LANGUAGE sql STABLE STRICT RETURN weir.find_table(name, current_schemas(false));
COMMENT ON FUNCTION weir.table_named IS 'Like a cast to regclass, but needs no privilege on the schema';

-- The role on whose authority a SECURITY DEFINER function changes the catalogue or a dashboard.
CREATE FUNCTION weir.editor() RETURNS regrole
  LANGUAGE c AS 'MODULE_PATHNAME', 'editor_wrapper';

CREATE FUNCTION weir.require_at_most(what text, size integer, most integer, unit text) RETURNS void
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF size > most THEN
    RAISE program_limit_exceeded USING MESSAGE = format('%s can have at most %s %s', what, most, unit);
  END IF;
END
$$;

CREATE FUNCTION weir.term_named(wanted text) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  named text := (SELECT term FROM weir.glossary WHERE lower(term) = lower(btrim(wanted)));
BEGIN
  IF named IS NULL THEN
    RAISE undefined_object USING
      MESSAGE = format('term "%s" is not in the glossary', wanted),
      HINT = 'A member of weir_steward can add it with weir.define_term.';
  END IF;
  RETURN named;
END
$$;

-- NULL leaves a part as it is.
CREATE FUNCTION weir.annotate(
  target regclass, owner text DEFAULT NULL, tags text[] DEFAULT NULL, terms text[] DEFAULT NULL, notes text DEFAULT NULL,
  sample_rate double precision DEFAULT NULL, stale_after interval DEFAULT NULL) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
  is_steward boolean := pg_has_role(weir.editor(), 'weir_steward', 'USAGE');
  listed weir.listed_relations := (SELECT l FROM weir.listed_relations l WHERE l.relation = target AND NOT l.relispartition);
  before weir.annotations;
BEGIN
  IF listed IS NULL THEN
    RAISE wrong_object_type USING
      MESSAGE = format('"%s" is not in the catalogue', target),
      DETAIL = 'The catalogue holds tables and views, except partitions and temporary and system ones.';
  ELSIF NOT is_steward AND NOT pg_has_role(weir.editor(), listed.relowner, 'USAGE') THEN
    RAISE insufficient_privilege USING MESSAGE = format('must be the owner of "%s" or a member of weir_steward', target);
  ELSIF sample_rate <= 0 OR sample_rate > 1 THEN
    RAISE invalid_parameter_value USING MESSAGE = 'sample_rate must be above 0 and at most 1';
  ELSIF stale_after < '0' THEN
    RAISE invalid_parameter_value USING MESSAGE = 'stale_after must not be negative';
  ELSIF stale_after > '0' AND target NOT IN (TABLE weir.foreign_tables) THEN
    RAISE wrong_object_type USING
      MESSAGE = format('"%s" cannot have stale_after', target),
      DETAIL = 'Only Iceberg and ClickHouse say when a table last changed.';
  END IF;
  PERFORM weir.require_at_most('the owner', length(owner), 500, 'characters'),
          weir.require_at_most('the notes', length(notes), 100000, 'characters'),
          weir.require_at_most('a table', cardinality(tags), 100, 'tags'),
          weir.require_at_most('a table', cardinality(terms), 1000, 'terms');
  PERFORM weir.require_text('a tag', tag) FROM unnest(tags) tag;

  INSERT INTO weir.annotations AS a (relation) VALUES (target)
  ON CONFLICT (relation) DO UPDATE SET relation = excluded.relation RETURNING a.* INTO before;
  tags := ARRAY(SELECT DISTINCT lower(btrim(tag)) FROM unnest(coalesce(tags, before.tags)) tag ORDER BY 1);
  IF ('curated' = ANY (tags)) <> ('curated' = ANY (before.tags)) AND NOT is_steward THEN
    RAISE insufficient_privilege USING MESSAGE = 'only a member of weir_steward can add or remove the tag "curated"';
  END IF;
  UPDATE weir.annotations a
  SET owner = nullif(coalesce(owner, a.owner), ''), tags = tags, notes = nullif(coalesce(notes, a.notes), ''),
      terms = CASE WHEN terms IS NULL THEN a.terms ELSE ARRAY(SELECT DISTINCT weir.term_named(t) FROM unnest(terms) t ORDER BY 1) END,
      sample_rate = nullif(coalesce(sample_rate, a.sample_rate), 1),
      stale_after = nullif(coalesce(stale_after, a.stale_after), '0')
  WHERE a.relation = target;
  PERFORM weir.record('annotate', target, NULL, CASE WHEN tags <> before.tags THEN format('tags %s', tags) END);
END
$$;
COMMENT ON FUNCTION weir.annotate IS 'Sets parts of a table''s entry in the catalogue, for every role to read';

-- Both the index and questions go through this. Postgres's parser would keep "a.b" and "a/b" whole.
CREATE FUNCTION weir.spaced(content text) RETURNS text
  LANGUAGE sql IMMUTABLE PARALLEL SAFE RETURN translate(coalesce(content, ''), E'./\\-@:<>&~', '          ');

CREATE FUNCTION weir.words(content text) RETURNS tsvector
  LANGUAGE sql IMMUTABLE PARALLEL SAFE RETURN to_tsvector('english', weir.spaced(content));

CREATE FUNCTION weir.define_term(term text, definition text, synonyms text[] DEFAULT '{}') RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
DECLARE
  names text[] := btrim(term) || ARRAY(SELECT btrim(synonym) FROM unnest(synonyms) synonym);
BEGIN
  PERFORM weir.require_unrestricted(), weir.require_at_most('a term', cardinality(synonyms), 100, 'synonyms'),
          weir.require_at_most('a definition', length(definition), 10000, 'characters'),
          weir.require_text('the definition', left(btrim(definition), 500));
  PERFORM weir.require_text('a term or synonym', name) FROM unnest(names) name;
  INSERT INTO weir.glossary AS g
  SELECT names[1], define_term.definition, names[2:], string_agg(format('(%s)', asked), '|')::tsquery,
         strip(weir.words(array_to_string(names, ' ')))
  FROM unnest(names) name, plainto_tsquery('english', weir.spaced(name)) asked WHERE numnode(asked) > 0
  ON CONFLICT ((lower(g.term))) DO UPDATE
  SET (definition, synonyms, mentioned, words) = (excluded.definition, excluded.synonyms, excluded.mentioned, excluded.words);
  PERFORM weir.record('define term', NULL, NULL, names[1]);
END
$$;

CREATE FUNCTION weir.drop_term(term text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  named text := weir.term_named(term);
BEGIN
  PERFORM weir.require_unrestricted();
  DELETE FROM weir.glossary g WHERE g.term = named;
  UPDATE weir.annotations SET terms = array_remove(terms, named) WHERE named = ANY (terms);
  PERFORM weir.record('drop term', NULL, NULL, named);
END
$$;

REVOKE ALL ON FUNCTION weir.editor, weir.term_named, weir.define_term, weir.drop_term FROM PUBLIC;
GRANT EXECUTE ON FUNCTION weir.define_term, weir.drop_term TO weir_steward;


-- Which tables and joins people use, counted from the audit trail. Neither roles nor literals get here.

CREATE TABLE weir.table_usage (
  relation regclass,
  day date,
  reads bigint NOT NULL,
  PRIMARY KEY (relation, day)
);

-- `columns` of `relation` equal `other_columns` of `other`, pair by pair.
CREATE TABLE weir.join_usage (
  relation regclass,
  other regclass,
  columns name[],
  other_columns name[],
  day date,
  uses bigint NOT NULL,
  PRIMARY KEY (relation, other, columns, other_columns, day)
);
CREATE INDEX ON weir.join_usage (other);

-- A dump leaves this out, as it does the audit trail.
CREATE TABLE weir.usage_counted (
  only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
  until timestamptz NOT NULL
);

SELECT pg_extension_config_dump('weir.table_usage', 'WHERE relation IN (SELECT oid FROM pg_catalog.pg_class)');
SELECT pg_extension_config_dump('weir.join_usage',
  'WHERE relation IN (SELECT oid FROM pg_catalog.pg_class) AND other IN (SELECT oid FROM pg_catalog.pg_class)');

CREATE FUNCTION weir.count_usage() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET TimeZone = 'UTC' SET jit = off AS $$
DECLARE
  oldest date := current_date - 30;
  since timestamptz;
  began timestamptz;
BEGIN
  INSERT INTO weir.usage_counted AS c (until) VALUES (oldest)
  ON CONFLICT (only_row) DO UPDATE SET until = greatest(c.until, oldest) RETURNING until INTO since;
  began := clock_timestamp();
  WITH reads AS (
    SELECT r.at::date AS day, r.relation, r.joins, count(*) AS times
    FROM weir.audit_lines(since) AS line, json_to_record(line::json) AS r (at timestamptz, event text, relation text, joins jsonb)
    WHERE r.event = 'read' AND r.at >= since AND r.at < began
    GROUP BY 1, 2, 3
  ), names AS MATERIALIZED (
    SELECT format('%I.%I', nspname, relname) COLLATE "default" AS name, relation FROM weir.listed_relations
  ), tables AS (
    INSERT INTO weir.table_usage AS u
    SELECT n.relation, day, sum(times) FROM reads r JOIN names n ON n.name = r.relation GROUP BY 1, 2
    ON CONFLICT (relation, day) DO UPDATE SET reads = u.reads + excluded.reads
  )
  INSERT INTO weir.join_usage AS u
  SELECT one.relation, other.relation, j.columns, j.other_columns, day, sum(times)
  FROM reads r CROSS JOIN jsonb_to_recordset(r.joins) AS j (relation text, other text, columns name[], other_columns name[])
  JOIN names one ON one.name = j.relation JOIN names other ON other.name = j.other
  GROUP BY 1, 2, 3, 4, 5
  ON CONFLICT ON CONSTRAINT join_usage_pkey DO UPDATE SET uses = u.uses + excluded.uses;
  UPDATE weir.usage_counted SET until = began;
  DELETE FROM weir.table_usage WHERE day < oldest OR NOT EXISTS (SELECT FROM pg_class WHERE oid = relation);
  DELETE FROM weir.join_usage WHERE day < oldest OR (SELECT count(*) FROM unnest(ARRAY[relation, other]) r JOIN pg_class ON oid = r) < 2;
END
$$;
REVOKE ALL ON FUNCTION weir.count_usage FROM PUBLIC;

-- NULL once a table or a column has gone.
CREATE FUNCTION weir.join_condition(one regclass, columns name[], other regclass, other_columns name[]) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp BEGIN ATOMIC
  SELECT string_agg(format('%s.%I = %s.%I', one, pair.a, other, pair.b), ' AND ' ORDER BY pair.number)
  FROM unnest(columns, other_columns) WITH ORDINALITY AS pair (a, b, number)
  JOIN pg_attribute x ON (x.attrelid, x.attname) = (one, pair.a)
  JOIN pg_attribute y ON (y.attrelid, y.attname) = (other, pair.b)
  HAVING count(*) = cardinality(columns);
END;

CREATE VIEW weir.popular_tables AS
  SELECT relation, sum(reads)::bigint AS reads FROM weir.table_usage
  WHERE EXISTS (SELECT FROM pg_class WHERE oid = relation) GROUP BY relation ORDER BY 2 DESC;
COMMENT ON VIEW weir.popular_tables IS 'How often each governed table was read in the last 30 days';

CREATE VIEW weir.popular_joins AS
  SELECT relation, other, condition, sum(uses)::bigint AS uses
  FROM weir.join_usage, weir.join_condition(relation, columns, other, other_columns) AS condition
  WHERE condition IS NOT NULL GROUP BY 1, 2, 3 ORDER BY 4 DESC;
COMMENT ON VIEW weir.popular_joins IS 'How often queries joined tables on these columns in the last 30 days';

GRANT SELECT ON weir.popular_tables, weir.popular_joins TO PUBLIC;


-- Search. Event triggers keep an index of each table's words, so that a search only reads.
--
-- The index must never make DDL wait or fail. A change therefore inserts new rows, and deletes the old
-- ones only where that cannot conflict; the newest row counts. A dump leaves the index out, since the
-- restore's own DDL builds it.

CREATE TABLE weir.search_index (
  relation oid,
  -- Each 32 columns have a row, so that a comment on one costs the same in any width of table.
  -- Part 0 also has the table's own words.
  part integer,
  indexed_at timestamptz,
  nspname name NOT NULL,
  words tsvector NOT NULL,
  PRIMARY KEY (relation, part, indexed_at)
);
CREATE INDEX ON weir.search_index USING gin (words) WITH (gin_pending_list_limit = 128);
GRANT SELECT ON weir.search_index TO PUBLIC;

-- "orderItems" is found by its whole and by its parts.
CREATE FUNCTION weir.name_words(names text) RETURNS tsvector
  LANGUAGE sql IMMUTABLE PARALLEL SAFE
  RETURN weir.words(CASE WHEN names = lower(names) THEN names
                         ELSE names || ' ' || regexp_replace(names, '([[:lower:]])([[:upper:]])', E'\\1 \\2', 'g') END);

-- With no `only_part`, all parts. A plan made while the index was small must not scan it all later.
CREATE FUNCTION weir.index_table(target oid, only_part integer DEFAULT NULL) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning
  SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
  first_part integer := coalesce(only_part, 0);
  last_part integer := coalesce(only_part, 1000);
BEGIN
  IF current_setting('transaction_isolation') = 'read committed' THEN
    DELETE FROM weir.search_index WHERE ctid = ANY (ARRAY(
      SELECT ctid FROM weir.search_index WHERE relation = target AND part BETWEEN first_part AND last_part FOR UPDATE SKIP LOCKED));
  END IF;
  INSERT INTO weir.search_index
  SELECT target, c.part, clock_timestamp(), l.nspname,
         setweight(weir.name_words(c.names), 'C') || weir.words(c.comments) || CASE WHEN c.part > 0 THEN '' ELSE
           setweight(weir.name_words(l.relname::text COLLATE "default"), 'A')
           || setweight(weir.words(concat_ws(' ', left(d.description, 10000), a.tags, a.terms)), 'B')
           || setweight(weir.name_words(l.nspname::text COLLATE "default"), 'C')
           || weir.words(concat_ws(' ', a.owner, left(a.notes, 30000))) END
  FROM weir.listed_relations l
  LEFT JOIN pg_description d ON (d.objoid, d.classoid, d.objsubid) = (target, 'pg_class'::regclass, 0)
  LEFT JOIN weir.annotations a ON a.relation = target
  CROSS JOIN (
    SELECT number / 32 AS part, string_agg(name, ' ') COLLATE "default" AS names, string_agg(left(comment, 1000), ' ') AS comments
    FROM (SELECT attnum, attname::text, description FROM pg_attribute
          LEFT JOIN pg_description ON (objoid, classoid, objsubid) = (target, 'pg_class'::regclass, attnum)
          WHERE attrelid = target AND NOT attisdropped AND attnum BETWEEN greatest(first_part * 32, 1) AND last_part * 32 + 31
          UNION ALL SELECT 0, '', NULL WHERE first_part = 0) AS columns (number, name, comment)
    GROUP BY 1) c
  WHERE l.relation = target
  ON CONFLICT DO NOTHING;
END
$$;

CREATE FUNCTION weir.index_after_ddl() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  changed record;
BEGIN
  FOR changed IN
    SELECT DISTINCT classid, objid, objsubid FROM pg_event_trigger_ddl_commands()
    WHERE object_type ~ '^(foreign |materialized )?(table|view)( column)?$' AND schema_name NOT IN ('pg_temp', 'weir')
       OR object_type = 'schema' AND TG_TAG = 'ALTER SCHEMA'
  LOOP
    IF changed.classid = 'pg_namespace'::regclass THEN
      PERFORM weir.index_table(c.oid, 0) FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
      WHERE n.oid = changed.objid AND c.relkind IN ('r', 'p', 'f', 'v', 'm') AND n.nspname IS DISTINCT FROM (
        SELECT nspname FROM weir.search_index WHERE relation = c.oid AND part = 0 ORDER BY indexed_at DESC LIMIT 1);
    ELSIF TG_TAG = 'COMMENT' THEN
      PERFORM weir.index_table(changed.objid, changed.objsubid / 32);
    ELSIF TG_TAG = 'ALTER TABLE' AND (SELECT relhassubclass AND relkind = 'r' FROM pg_class WHERE oid = changed.objid) THEN
      PERFORM weir.index_table(relation) FROM (
        WITH RECURSIVE family (relation) AS (
          SELECT changed.objid UNION SELECT inhrelid FROM pg_inherits JOIN family ON inhparent = relation)
        TABLE family) AS family;
    ELSE
      PERFORM weir.index_table(changed.objid);
    END IF;
  END LOOP;
END
$$;

CREATE FUNCTION weir.index_after_drop() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  dropped record;
BEGIN
  FOR dropped IN
    SELECT objid, min(objsubid) = 0 AS is_whole FROM pg_event_trigger_dropped_objects()
    WHERE object_type ~ '^(foreign |materialized )?(table|view)( column)?$' AND NOT is_temporary AND schema_name <> 'weir'
    GROUP BY objid
  LOOP
    PERFORM weir.index_table(dropped.objid);
    IF dropped.is_whole THEN
      DELETE FROM weir.annotations WHERE relation = dropped.objid;
    END IF;
  END LOOP;
END
$$;

CREATE FUNCTION weir.index_annotation() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM weir.index_table(new.relation, 0);
  RETURN NULL;
END
$$;
CREATE TRIGGER index_words AFTER INSERT OR UPDATE ON weir.annotations FOR EACH ROW EXECUTE FUNCTION weir.index_annotation();

-- What the background worker does on each visit.
CREATE FUNCTION weir.tend_catalogue() RETURNS void
LANGUAGE sql BEGIN ATOMIC
  SELECT weir.count_usage();
  DELETE FROM weir.search_index WHERE ctid = ANY (ARRAY(
    SELECT i.ctid FROM weir.search_index i
    WHERE NOT EXISTS (SELECT FROM pg_class WHERE oid = i.relation) OR EXISTS (
      SELECT FROM weir.search_index n WHERE (n.relation, n.part) = (i.relation, i.part) AND n.indexed_at > i.indexed_at)
    FOR UPDATE SKIP LOCKED));
END;

CREATE FUNCTION weir.refresh_catalogue() RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp BEGIN ATOMIC
  SELECT weir.require_unrestricted();
  SELECT weir.index_table(relation) FROM weir.listed_relations;
  SELECT weir.tend_catalogue();
END;
COMMENT ON FUNCTION weir.refresh_catalogue IS 'Counts the latest reads and joins, and rebuilds the search index';

-- The words of a question, those that the glossary adds to them, and how much each says.
CREATE FUNCTION weir.search_terms(question text) RETURNS TABLE (term tsquery, weight double precision, matches bigint)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
DECLARE
  asked tsvector := weir.name_words(question);
  total bigint := (SELECT count(*) FROM weir.search_index);
  -- A word in more entries than this says little, and is not worth counting to the end.
  common bigint := greatest(2000, total / 5);
  word text;
BEGIN
  FOR word, weight IN
    SELECT lexeme, max(share) FROM (
      SELECT unnest(tsvector_to_array(asked)), 1
      UNION ALL SELECT unnest(tsvector_to_array(words)), 0.7 FROM weir.glossary WHERE asked @@ mentioned
    ) AS words (lexeme, share) GROUP BY lexeme
  LOOP
    term := array_to_tsvector(ARRAY[word])::text::tsquery;
    matches := (SELECT count(*) FROM (SELECT FROM weir.search_index WHERE words @@ term LIMIT common) found);
    IF matches = 0 AND length(word) >= 3 THEN
      term := (term::text || ':*')::tsquery;
      weight := weight / 2;
      matches := (SELECT count(*) FROM (SELECT FROM weir.search_index WHERE words @@ term LIMIT common) found);
    END IF;
    CONTINUE WHEN matches = 0;
    matches := CASE matches WHEN common THEN greatest(common, total / 2) ELSE matches END;
    weight := weight * ln(1 + (total - matches + 0.5) / (matches + 0.5));
    RETURN NEXT;
  END LOOP;
END
$$;

-- A word scores by its rarity and by where the entry has it. Candidates come from the rarer words.
CREATE FUNCTION weir.search(question text, max_results integer DEFAULT 10)
  RETURNS TABLE (name text, kind text, description text, tags text[], status text, rank real)
LANGUAGE plpgsql STABLE STRICT SET search_path = pg_catalog, pg_temp SET client_min_messages = warning
  SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_column
DECLARE
  -- For a column's comment or the notes; a column's name or the schema; the comment, tags or terms; the name.
  places constant real[] := '{0.25, 0.5, 0.7, 1}';
  shortlist integer := greatest(2 * least(max_results, 1000), 40);
  as_name text := btrim(replace(question, '"', ''));
BEGIN
  PERFORM weir.require_at_most('a search', length(question), 2000, 'characters'),
          weir.require_at_most('a search', max_results, 1000, 'results');
  IF max_results < 1 THEN
    RAISE invalid_parameter_value USING MESSAGE = 'max_results must be at least 1';
  END IF;
  RETURN QUERY
  WITH terms AS MATERIALIZED (
    SELECT * FROM weir.search_terms(question)
  ), any_term AS MATERIALIZED (
    SELECT string_agg(term::text, '|')::tsquery AS query FROM terms
  ), candidates AS (
    SELECT DISTINCT best.relation
    FROM (SELECT term FROM terms WHERE matches < 2000 UNION (SELECT term FROM terms ORDER BY matches LIMIT 1)) t,
    LATERAL (SELECT relation FROM (SELECT relation FROM weir.search_index WHERE words @@ t.term
                                   ORDER BY ts_rank(places, words, (TABLE any_term)) DESC, length(words)) ranked
             WHERE (SELECT NOT relispartition FROM pg_class WHERE oid = relation) LIMIT 2 * shortlist) best
  ), scored AS (
    SELECT c.relation, (
      SELECT sum(weight * strength) FROM (
        SELECT t.weight, max(ts_rank(places, i.words, t.term)) AS strength
        FROM (SELECT DISTINCT ON (part) words FROM weir.search_index WHERE relation = c.relation ORDER BY part DESC, indexed_at DESC) i
        JOIN terms t ON i.words @@ t.term GROUP BY t.term, t.weight) found) AS score
    FROM candidates c ORDER BY 2 DESC NULLS LAST, 1 LIMIT shortlist
  ), named AS (
    SELECT relation, 100 AS score FROM weir.listed_relations
    WHERE relname = ANY (ARRAY[as_name, lower(as_name), split_part(as_name, '.', 2)]::name[])
      AND lower(as_name) IN (lower(relname::text COLLATE "default"), lower(nspname || '.' || relname COLLATE "default"))
  )
  SELECT e.name, e.kind, e.description, e.tags, e.status,
         (s.score * CASE WHEN 'deprecated' = ANY (e.tags) THEN 0.5 WHEN 'curated' = ANY (e.tags) THEN 1.25 ELSE 1 END
          * (1 + 0.02 * ln(1 + coalesce((SELECT reads FROM weir.popular_tables p WHERE p.relation = s.relation), 0))))::real
  FROM (SELECT relation, sum(score) AS score FROM (TABLE scored UNION ALL TABLE named) both_ways GROUP BY 1 HAVING sum(score) > 0) s,
  LATERAL (SELECT * FROM weir.catalogue WHERE relation = s.relation LIMIT 1) e
  ORDER BY 6 DESC, length(e.name), 1 LIMIT max_results;
END
$$;
COMMENT ON FUNCTION weir.search IS 'The tables that best match some words or a question';

REVOKE ALL ON FUNCTION weir.index_table, weir.index_after_ddl, weir.index_after_drop, weir.index_annotation,
  weir.tend_catalogue, weir.refresh_catalogue FROM PUBLIC;
GRANT EXECUTE ON FUNCTION weir.refresh_catalogue TO weir_steward;

SELECT weir.index_table(relation) FROM weir.listed_relations;

CREATE EVENT TRIGGER weir_index_changes ON ddl_command_end
  WHEN TAG IN ('CREATE TABLE', 'CREATE TABLE AS', 'SELECT INTO', 'CREATE FOREIGN TABLE', 'CREATE VIEW',
               'CREATE MATERIALIZED VIEW', 'CREATE SCHEMA', 'IMPORT FOREIGN SCHEMA', 'ALTER TABLE', 'ALTER FOREIGN TABLE',
               'ALTER VIEW', 'ALTER MATERIALIZED VIEW', 'ALTER SCHEMA', 'COMMENT')
  EXECUTE FUNCTION weir.index_after_ddl();
ALTER EVENT TRIGGER weir_index_changes ENABLE ALWAYS;
CREATE EVENT TRIGGER weir_index_drops ON sql_drop EXECUTE FUNCTION weir.index_after_drop();


-- A table's whole entry. These functions run as their caller, and tell of a table's contents (its size
-- and age) only what the caller could find out by reading it.

-- Refuses a role that would be refused the table.
CREATE FUNCTION weir.source_facts(target regclass) RETURNS jsonb
  LANGUAGE c STABLE STRICT AS 'MODULE_PATHNAME', 'source_facts_wrapper';

CREATE FUNCTION weir.defining_sql(target regclass) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp BEGIN ATOMIC
  SELECT btrim(CASE kind WHEN 'model' THEN (SELECT sql FROM weir.catalogue_models WHERE relation = target)
                         ELSE weir.without_literals(pg_get_viewdef(target, true)) END, ' ;')
  FROM weir.catalogue WHERE relation = target AND has_sql;
END;
COMMENT ON FUNCTION weir.defining_sql IS 'The query of a view or model, with ? for each literal';

-- What the caller gets of a table, and its size and age if that is enough. A source that is down
-- leaves the rest of an entry standing.
CREATE FUNCTION weir.facts(target regclass) RETURNS jsonb
LANGUAGE plpgsql STABLE STRICT SET search_path = pg_catalog, pg_temp SET TimeZone = 'UTC' AS $$
DECLARE
  listed weir.catalogue := (SELECT c FROM weir.catalogue c WHERE relation = target);
  class pg_class := (SELECT c FROM pg_class c WHERE oid = target);
  is_source boolean := listed.kind IN ('model', 'Iceberg table', 'ClickHouse table');
  facts jsonb;
BEGIN
  IF listed.relation IS NULL THEN
    RAISE wrong_object_type USING
      MESSAGE = format('"%s" is not in the catalogue', target),
      DETAIL = 'The catalogue holds tables and views, except partitions and temporary and system ones.';
  ELSIF (is_source OR listed.kind = 'masking view') AND listed.status <> 'approved' THEN
    RETURN jsonb_build_object('access', CASE listed.status WHEN 'denied' THEN 'denied' ELSE 'awaiting review' END);
  ELSIF NOT (has_schema_privilege(class.relnamespace, 'USAGE') AND has_any_column_privilege(target, 'SELECT')) THEN
    RETURN '{"access": "no privilege"}';
  ELSIF row_security_active(target) THEN
    RETURN '{"access": "some rows"}';
  ELSIF class.relkind IN ('r', 'p', 'm') THEN
    RETURN (
      SELECT jsonb_build_object('access', 'readable', 'bytes', sum(pg_total_relation_size(oid)),
                                'rows', (sum(reltuples::float8) FILTER (WHERE reltuples >= 0))::bigint)
      FROM pg_class WHERE relkind <> 'p' AND oid = ANY (target::oid || ARRAY(SELECT relid::oid FROM pg_partition_tree(target))));
  ELSIF NOT is_source THEN
    RETURN '{"access": "readable"}';
  END IF;
  BEGIN
    facts := weir.source_facts(target);
  EXCEPTION
    WHEN insufficient_privilege THEN RETURN jsonb_build_object('access', 'refused', 'problem', SQLERRM);
    WHEN OTHERS THEN RETURN jsonb_build_object('access', 'unknown', 'problem', SQLERRM);
  END;
  RETURN facts || jsonb_build_object('changed_at', to_timestamp((facts ->> 'changed_at')::float8));
END
$$;

-- A table is sampled or stale if anything that it is built from is. `own` is its weir.facts.
CREATE FUNCTION weir.freshness_given(
  target regclass, own jsonb, OUT changed_at timestamptz, OUT stale boolean, OUT sampled boolean, OUT sample_rate float8)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp BEGIN ATOMIC
  WITH RECURSIVE upstream (relation) AS (
    SELECT freshness_given.target
    UNION SELECT l.source FROM upstream u,
      LATERAL (SELECT source FROM weir.catalogue_lineage c WHERE c.target = u.relation OFFSET 0) l)
  SELECT (own ->> 'changed_at')::timestamptz,
         coalesce(bool_or(m.failing OR CASE WHEN a.stale_after IS NOT NULL THEN now() - a.stale_after > coalesce(
           m.succeeded_at,
           (CASE u.relation WHEN target THEN own ELSE weir.facts(u.relation) END ->> 'changed_at')::timestamptz) END), false),
         coalesce(bool_or(a.sample_rate IS NOT NULL OR weir.defining_sql(u.relation) ~ ' TABLESAMPLE '), false),
         min(a.sample_rate)
  FROM upstream u LEFT JOIN weir.annotations a USING (relation) LEFT JOIN weir.catalogue_models m USING (relation);
END;

CREATE FUNCTION weir.freshness(
  target regclass, OUT changed_at timestamptz, OUT stale boolean, OUT sampled boolean, OUT sample_rate float8)
LANGUAGE sql STABLE STRICT BEGIN ATOMIC
  SELECT * FROM weir.freshness_given(target, weir.facts(target));
END;
COMMENT ON FUNCTION weir.freshness(regclass) IS 'When a table last changed, and whether it is stale or a sample';

-- The joins that people use most, then foreign keys.
CREATE FUNCTION weir.joins_of(target regclass) RETURNS jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp BEGIN ATOMIC
  SELECT jsonb_agg(jsonb_build_object('table', other::text, 'on', condition, 'uses', uses) ORDER BY uses DESC NULLS LAST, condition)
  FROM (
    SELECT other, condition, max(uses) AS uses FROM (
      SELECT CASE relation WHEN target THEN other ELSE relation END, condition, uses
      FROM weir.popular_joins WHERE target IN (relation, other)
      UNION ALL
      SELECT CASE conrelid WHEN target THEN confrelid ELSE conrelid END::regclass,
             weir.join_condition(conrelid, keys.own, confrelid, keys.referenced), NULL
      FROM pg_constraint, LATERAL (
        SELECT array_agg(a.attname ORDER BY a.attname), array_agg(b.attname ORDER BY a.attname)
        FROM unnest(conkey, confkey) AS pair (own, referenced)
        JOIN pg_attribute a ON (a.attrelid, a.attnum) = (conrelid, pair.own)
        JOIN pg_attribute b ON (b.attrelid, b.attnum) = (confrelid, pair.referenced)) AS keys (own, referenced)
      WHERE contype = 'f' AND conparentid = 0 AND target IN (conrelid, confrelid)
    ) AS joins (other, condition, uses)
    GROUP BY 1, 2 ORDER BY 3 DESC NULLS LAST, 2 LIMIT 10) best;
END;

CREATE FUNCTION weir.entry(target regclass) RETURNS jsonb
LANGUAGE plpgsql STABLE STRICT SET search_path = pg_catalog, pg_temp SET TimeZone = 'UTC' SET jit = off AS $$
#variable_conflict use_variable
DECLARE
  facts jsonb := weir.facts(target);
BEGIN
  RETURN (
    SELECT jsonb_strip_nulls(facts || to_jsonb(weir.freshness_given(target, facts)) || jsonb_build_object(
      'name', e.name, 'kind', e.kind, 'description', e.description, 'owner', e.owner, 'tags', nullif(e.tags, '{}'),
      'terms', (SELECT jsonb_object_agg(g.term, g.definition) FROM weir.glossary g WHERE g.term = ANY (e.terms)),
      'notes', e.notes, 'status', e.status, 'masking_view', e.masking_view::text,
      'how_to_ask', CASE
        WHEN facts ->> 'access' IN ('readable', 'unknown') THEN NULL
        WHEN e.kind IN ('model', 'Iceberg table', 'ClickHouse table', 'table')
        THEN format('SELECT weir.request_review(weir.table_named(%L), ''why you need it'')', e.name)
        ELSE format('Ask its owner, %s.', e.owner) END,
      'sql', weir.defining_sql(target),
      'built_from', (SELECT jsonb_agg(c.name ORDER BY c.name) FROM weir.catalogue_lineage l
                     JOIN weir.catalogue c ON c.relation = l.source WHERE l.target = target),
      'feeds', (SELECT jsonb_agg(c.name ORDER BY c.name) FROM weir.catalogue_lineage l
                JOIN weir.catalogue c ON c.relation = l.target WHERE l.source = target),
      'reads', (SELECT p.reads FROM weir.popular_tables p WHERE p.relation = target),
      'joins', weir.joins_of(target),
      'columns', (
        SELECT jsonb_agg(to_jsonb(c) - '{relation,number}'::text[] || jsonb_build_object(
          'scopes_rows', nullif(c.scopes_rows, false),
          'built_from', (SELECT jsonb_agg(DISTINCT format('%s.%I', l.source, l.source_column)) FROM weir.lineage l
                         WHERE l.target = target AND l.target_column = c.name AND l.source_column IS NOT NULL)) ORDER BY c.number)
        FROM weir.catalogue_columns c WHERE c.relation = target)))
    FROM weir.catalogue e WHERE e.relation = target);
END
$$;
COMMENT ON FUNCTION weir.entry(regclass) IS 'A table''s whole entry in the catalogue, as JSON';

CREATE FUNCTION weir.listed(items jsonb) RETURNS text
  LANGUAGE sql IMMUTABLE PARALLEL SAFE RETURN (SELECT string_agg(item, ', ') FROM jsonb_array_elements_text(items) item);

CREATE FUNCTION weir.describe(target regclass) RETURNS TABLE (item text, value text)
LANGUAGE sql STABLE STRICT BEGIN ATOMIC
  SELECT line.item, line.value FROM weir.entry(target) e, LATERAL (
    VALUES
      (1, 0::bigint, 'name', e ->> 'name'),
      (2, 0, 'kind', e ->> 'kind'),
      (3, 0, 'description', e ->> 'description'),
      (4, 0, 'owner', e ->> 'owner'),
      (5, 0, 'tags', weir.listed(e -> 'tags')),
      (6, 0, 'review', e ->> 'status'),
      (7, 0, 'access', concat_ws(': ', e ->> 'access', e ->> 'problem')),
      (8, 0, 'masking view', e ->> 'masking_view'),
      (9, 0, 'how to ask', e ->> 'how_to_ask'),
      (10, 0, 'size', nullif(concat_ws(', ', 'about ' || (e ->> 'rows') || ' rows', pg_size_pretty((e ->> 'bytes')::bigint)), '')),
      (11, 0, 'last changed', date_trunc('second', (e ->> 'changed_at')::timestamptz)::text),
      (12, 0, 'stale', CASE WHEN (e -> 'stale')::boolean THEN 'yes' END),
      (13, 0, 'sampled', CASE WHEN (e -> 'sampled')::boolean THEN concat_ws(', ', 'yes', 'at a rate of ' || (e ->> 'sample_rate')) ELSE 'no' END),
      (16, 0, 'notes', e ->> 'notes'),
      (17, 0, 'built from', weir.listed(e -> 'built_from')),
      (18, 0, 'feeds', weir.listed(e -> 'feeds')),
      (19, 0, 'sql', e ->> 'sql'),
      (20, 0, 'reads', (e ->> 'reads') || ' in 30 days')
    UNION ALL
    SELECT 14, number, 'column', concat(
      quote_ident(c ->> 'name'), ' ', c ->> 'type',
      ' [' || nullif(concat_ws(', ', nullif(c ->> 'status', 'approved'), 'class ' || (c ->> 'class'), 'mask ' || (c ->> 'mask'),
                               CASE WHEN c ? 'scopes_rows' THEN 'scopes rows' END, 'from ' || weir.listed(c -> 'built_from')), '') || ']',
      ': ' || (c ->> 'description'))
    FROM jsonb_array_elements(e -> 'columns') WITH ORDINALITY AS columns (c, number)
    UNION ALL
    SELECT 15, number, 'term', term || ': ' || definition FROM jsonb_each_text(e -> 'terms') WITH ORDINALITY AS terms (term, definition, number)
    UNION ALL
    SELECT 21, number, 'join', format('%s [%s]', j ->> 'on', coalesce('uses: ' || (j ->> 'uses'), 'foreign key'))
    FROM jsonb_array_elements(e -> 'joins') WITH ORDINALITY AS joins (j, number)
  ) AS line (section, number, item, value)
  WHERE line.value IS NOT NULL ORDER BY line.section, line.number;
END;
COMMENT ON FUNCTION weir.describe(regclass) IS 'A table''s whole entry in the catalogue, in words';

-- A cast to regclass would refuse a role that has no privilege on the schema.
CREATE FUNCTION weir.entry(target text) RETURNS jsonb
  LANGUAGE sql STABLE STRICT RETURN weir.entry(weir.table_named(target));
CREATE FUNCTION weir.describe(target text) RETURNS TABLE (item text, value text)
  LANGUAGE sql STABLE STRICT BEGIN ATOMIC SELECT * FROM weir.describe(weir.table_named(target)); END;
CREATE FUNCTION weir.freshness(
  target text, OUT changed_at timestamptz, OUT stale boolean, OUT sampled boolean, OUT sample_rate float8)
  LANGUAGE sql STABLE STRICT BEGIN ATOMIC SELECT * FROM weir.freshness(weir.table_named(target)); END;


-- Dashboards: saved queries, which `weir dashboard` runs as whoever asks. No result is ever stored.
--
-- A saved query may hold literals, so only the roles that a dashboard is granted to can read it. Row
-- security without a policy, and no statistics, keep it from pg_read_all_data.

CREATE TABLE weir.dashboard_definitions (
  name text PRIMARY KEY,
  title text NOT NULL,
  description text
);

CREATE TABLE weir.dashboard_roles (
  dashboard text REFERENCES weir.dashboard_definitions ON DELETE CASCADE,
  -- Zero is PUBLIC.
  role regrole,
  owns boolean,
  PRIMARY KEY (dashboard, role, owns)
);

CREATE TABLE weir.dashboard_queries (
  dashboard text REFERENCES weir.dashboard_definitions ON DELETE CASCADE,
  title text,
  place integer NOT NULL,
  query text NOT NULL,
  -- The author's search path, so that the query means the same tables for every viewer.
  schemas name[] NOT NULL,
  chart text NOT NULL,
  x text,
  y text[] NOT NULL,
  series text,
  PRIMARY KEY (dashboard, title)
);
ALTER TABLE weir.dashboard_definitions ENABLE ROW LEVEL SECURITY, ALTER title SET STATISTICS 0,
  ALTER description SET STATISTICS 0, ALTER description SET STORAGE MAIN;
ALTER TABLE weir.dashboard_queries ENABLE ROW LEVEL SECURITY, ALTER title SET STATISTICS 0,
  ALTER query SET STATISTICS 0, ALTER query SET STORAGE MAIN;

SELECT pg_extension_config_dump('weir.dashboard_definitions', '');
SELECT pg_extension_config_dump('weir.dashboard_roles', 'WHERE role::oid = 0 OR role IN (SELECT oid FROM pg_catalog.pg_roles)');
SELECT pg_extension_config_dump('weir.dashboard_queries', '');

CREATE VIEW weir.dashboards WITH (security_barrier) AS
  SELECT d.name, d.title, d.description,
         (SELECT role FROM weir.dashboard_roles WHERE dashboard = d.name AND owns) AS owner,
         ARRAY(SELECT CASE role::oid WHEN 0 THEN 'public' ELSE role::text END FROM weir.dashboard_roles
               WHERE dashboard = d.name AND NOT owns ORDER BY 1) AS viewers
  FROM weir.dashboard_definitions d
  WHERE (SELECT rolsuper FROM pg_roles WHERE rolname = current_user) OR EXISTS (
    SELECT FROM weir.dashboard_roles WHERE dashboard = d.name AND (role::oid = 0 OR pg_has_role(role, 'USAGE')));
COMMENT ON VIEW weir.dashboards IS 'The dashboards that you may view';

CREATE VIEW weir.saved_queries WITH (security_barrier) AS
  SELECT * FROM weir.dashboard_queries WHERE dashboard IN (SELECT name FROM weir.dashboards);
COMMENT ON VIEW weir.saved_queries IS 'The queries of the dashboards that you may view';

GRANT SELECT ON weir.dashboards, weir.saved_queries TO PUBLIC;

-- Also makes changes to one dashboard take turns.
CREATE FUNCTION weir.require_dashboard_owner(wanted text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF NOT EXISTS (SELECT FROM weir.dashboard_definitions WHERE name = wanted) THEN
    RAISE undefined_object USING
      MESSAGE = format('dashboard "%s" does not exist', wanted),
      HINT = format('Make it with SELECT weir.create_dashboard(%L).', wanted);
  ELSIF NOT (SELECT rolsuper FROM pg_roles WHERE oid = weir.editor()) AND NOT EXISTS (
    SELECT FROM weir.dashboard_roles WHERE dashboard = wanted AND owns AND pg_has_role(weir.editor(), role, 'USAGE')
  ) THEN
    RAISE insufficient_privilege USING MESSAGE = format('must be the owner of dashboard "%s"', wanted);
  END IF;
  PERFORM FROM weir.dashboard_definitions WHERE name = wanted FOR UPDATE;
END
$$;

-- For its owner, a second call changes the title and the description.
CREATE FUNCTION weir.create_dashboard(name text, title text DEFAULT NULL, description text DEFAULT NULL) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
  title := coalesce(title, name);
  PERFORM weir.require_text('the name of a dashboard', name), weir.require_text('the title', title),
          weir.require_at_most('a description', length(description), 5000, 'characters');
  INSERT INTO weir.dashboard_definitions VALUES (name, title, description) ON CONFLICT DO NOTHING;
  IF FOUND THEN
    INSERT INTO weir.dashboard_roles VALUES (name, weir.editor(), true);
  ELSE
    PERFORM weir.require_dashboard_owner(name);
    UPDATE weir.dashboard_definitions d SET title = title, description = description WHERE d.name = name;
  END IF;
END
$$;

CREATE FUNCTION weir.drop_dashboard(name text) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp BEGIN ATOMIC
  SELECT weir.require_dashboard_owner(name);
  DELETE FROM weir.dashboard_definitions d WHERE d.name = drop_dashboard.name;
END;

CREATE FUNCTION weir.role_or_public(role text) RETURNS regrole
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF lower(role) = 'public' THEN
    RETURN 0;
  END IF;
  PERFORM weir.require_role(role::regrole);
  RETURN role::regrole;
END
$$;

CREATE FUNCTION weir.grant_dashboard(name text, role text) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp BEGIN ATOMIC
  SELECT weir.require_dashboard_owner(name);
  INSERT INTO weir.dashboard_roles VALUES (name, weir.role_or_public(role), false) ON CONFLICT DO NOTHING;
END;

CREATE FUNCTION weir.revoke_dashboard(name text, role text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM weir.require_dashboard_owner(name);
  DELETE FROM weir.dashboard_roles r WHERE (r.dashboard, r.role, r.owns) = (name, weir.role_or_public(revoke_dashboard.role), false);
  IF NOT FOUND THEN
    RAISE WARNING USING MESSAGE = format('dashboard "%s" is not granted to %s', name, role);
  END IF;
END
$$;

CREATE FUNCTION weir.store_query(saved weir.dashboard_queries) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM weir.require_dashboard_owner(saved.dashboard), weir.require_text('the title', saved.title),
          weir.require_text('the query', left(btrim(saved.query), 500)),
          weir.require_at_most('a saved query', length(saved::text), 100000, 'characters');
  IF (saved.chart IN ('table', 'number', 'bar', 'line', 'scatter')) IS NOT TRUE THEN
    RAISE invalid_parameter_value USING
      MESSAGE = format('chart "%s" does not exist', saved.chart), HINT = 'The charts are table, number, bar, line and scatter.';
  END IF;
  saved.y := ARRAY(SELECT name FROM unnest(saved.y) name WHERE name IS NOT NULL);
  saved.schemas := ARRAY(SELECT name FROM unnest(saved.schemas) name WHERE name IS NOT NULL);
  SELECT coalesce(saved.place, max(place) FILTER (WHERE title = saved.title), max(place) + 1, 1) INTO saved.place
  FROM weir.dashboard_queries WHERE dashboard = saved.dashboard;
  DELETE FROM weir.dashboard_queries WHERE (dashboard, title) = (saved.dashboard, saved.title);
  INSERT INTO weir.dashboard_queries SELECT saved.*;
  PERFORM weir.require_at_most('a dashboard', count(*)::integer, 100, 'queries')
  FROM weir.dashboard_queries WHERE dashboard = saved.dashboard;
END
$$;

-- Runs as its caller, so that Postgres can check the query's names and columns without reading a row.
CREATE FUNCTION weir.save_query(
  dashboard text, title text, query text, chart text DEFAULT 'table', x text DEFAULT NULL, y text[] DEFAULT '{}',
  series text DEFAULT NULL, place integer DEFAULT NULL, schemas name[] DEFAULT current_schemas(false)) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  bare text := regexp_replace(query, E'^[[:space:]\uFEFF]+|[[:space:];]+$', '', 'g');
  check_query text := format(E'SELECT %s FROM (%s\n) AS saved LIMIT 0',
    (SELECT string_agg(quote_ident(name), ', ') FROM unnest(y || x || series) name), bare);
  unread refcursor;
BEGIN
  PERFORM weir.store_query((dashboard, title, place, bare, schemas, lower(chart), x, y, series));
  PERFORM set_config('search_path', coalesce((SELECT string_agg(quote_ident(name), ', ') FROM unnest(schemas) name), ''), true);
  OPEN unread FOR EXECUTE check_query;
  CLOSE unread;
END
$$;
COMMENT ON FUNCTION weir.save_query IS 'Adds a query to a dashboard, or replaces the one of that title';

CREATE FUNCTION weir.drop_query(dashboard text, title text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM weir.require_dashboard_owner(dashboard);
  DELETE FROM weir.dashboard_queries q WHERE (q.dashboard, q.title) = (drop_query.dashboard, drop_query.title);
  IF NOT FOUND THEN
    RAISE undefined_object USING MESSAGE = format('dashboard "%s" has no query "%s"', dashboard, title);
  END IF;
END
$$;

CREATE FUNCTION weir.confine() RETURNS void
  LANGUAGE c AS 'MODULE_PATHNAME', 'confine_wrapper';
COMMENT ON FUNCTION weir.confine IS 'Until this read-only transaction ends, refuses functions that could act with your rights';

REVOKE ALL ON FUNCTION weir.require_dashboard_owner, weir.role_or_public FROM PUBLIC;


-- Takes back the privileges that Postgres gives without a GRANT in this script. It covers every object
-- before it, so it stays the last file. It ends each update script too, so it must bear running again.

-- pg_write_all_data may write any table despite REVOKE, and Weir acts on these as a superuser.
CREATE OR REPLACE FUNCTION weir.require_grant() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF NOT EXISTS (
    SELECT FROM (SELECT coalesce(relacl, acldefault('r', relowner)) FROM pg_class WHERE oid = TG_RELID
                 UNION ALL SELECT attacl FROM pg_attribute WHERE attrelid = TG_RELID) AS lists (acl), aclexplode(acl)
    WHERE privilege_type = TG_OP AND CASE grantee WHEN 0 THEN true ELSE pg_has_role(grantee, 'USAGE') END
  ) THEN
    RAISE insufficient_privilege USING
      MESSAGE = format('permission denied for table %s', TG_TABLE_NAME),
      DETAIL = 'Membership in pg_write_all_data does not cover Weir''s own tables.';
  END IF;
  RETURN NULL;
END
$$;
REVOKE ALL ON FUNCTION weir.require_grant FROM PUBLIC;

DO $$
DECLARE
  guarded regclass;
BEGIN
  FOR guarded IN SELECT oid FROM pg_catalog.pg_class WHERE relnamespace = 'weir'::regnamespace AND relkind = 'r' LOOP
    -- Role 10 is the bootstrap superuser, whose privileges every superuser has.
    EXECUTE pg_catalog.format(
      'CREATE OR REPLACE TRIGGER granted BEFORE INSERT OR UPDATE OR DELETE ON %s
       WHEN (NOT pg_catalog.pg_has_role(10::oid, ''USAGE'')) EXECUTE FUNCTION weir.require_grant()', guarded);
  END LOOP;
END
$$;

-- ALTER DEFAULT PRIVILEGES applies to an extension's objects too.
DO $$
DECLARE
  objects text;
  role_name text;
BEGIN
  FOR objects, role_name IN
    SELECT DISTINCT kinds.objects, coalesce(pg_catalog.quote_ident(r.rolname), 'PUBLIC')
    FROM pg_catalog.pg_default_acl d
    JOIN (VALUES ('r', 'TABLES'), ('S', 'SEQUENCES'), ('f', 'ROUTINES')) AS kinds (code, objects)
      ON kinds.code = d.defaclobjtype::text
    CROSS JOIN pg_catalog.aclexplode(d.defaclacl) a
    LEFT JOIN pg_catalog.pg_roles r ON r.oid = a.grantee
    WHERE pg_catalog.pg_get_userbyid(d.defaclrole) = current_user AND d.defaclnamespace IN (0, 'weir'::regnamespace)
      AND a.grantee <> d.defaclrole AND (a.grantee, kinds.code) <> (0, 'f')
  LOOP
    -- What these two got by default cannot be told from what the script gave them.
    IF role_name IN ('PUBLIC', pg_catalog.quote_ident('weir_steward')) THEN
      RAISE invalid_grant_operation USING
        MESSAGE = pg_catalog.format('default privileges would give %s access to Weir''s own %s', role_name, lower(objects)),
        HINT = 'Create the extension as another superuser, or revoke them with ALTER DEFAULT PRIVILEGES first.';
    END IF;
    EXECUTE pg_catalog.format('REVOKE ALL ON ALL %s IN SCHEMA weir FROM %s', objects, role_name);
  END LOOP;
  -- A function of the same name with closer parameter types would be called in place of Weir's.
  FOR role_name IN
    SELECT CASE a.grantee WHEN 0 THEN 'PUBLIC' ELSE a.grantee::regrole::text END
    FROM pg_catalog.pg_namespace n, pg_catalog.aclexplode(n.nspacl) a
    WHERE n.nspname = 'weir' AND a.privilege_type = 'CREATE' AND a.grantee <> n.nspowner
  LOOP
    EXECUTE pg_catalog.format('REVOKE CREATE ON SCHEMA weir FROM %s', role_name);
  END LOOP;
END
$$;
