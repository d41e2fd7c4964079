//! `CREATE FOREIGN TABLE … OPTIONS (create_if_missing 'true')`.
//!
//! The option is removed as it is used. So no dump holds it, and a restore creates nothing.

use std::sync::Arc;

use pgrx::pg_extern;
use pgrx::pg_sys::{self, Oid};

use super::local::{alter_locally, show_layout};
use super::{embedded, managed};
use crate::error::{Error, Result, SqlState};
use crate::govern::holds;
use crate::iceberg::Table;
use crate::iceberg::write::{self, Definition, NewColumn};
use crate::pg::govern::relation;
use crate::pg::report::{self, OrRaise};
use crate::pg::sql::{self, Snapshot, identifier, literal};
use crate::pg::{types, wait};
use crate::plan::Type;
use crate::source::validate::is_true;
use crate::source::{self, Address, Kind};

/// How a `numeric` with no modifier is stored.
const PLAIN_NUMERIC: Type = Type::Decimal { precision: Type::WIDE_DIGITS, scale: Type::PLAIN_SCALE };

/// An event trigger. It runs as whoever created the table.
#[pg_extern]
fn create_source() {
    const ASKING: &str = "
        SELECT DISTINCT t.ftrelid FROM pg_event_trigger_ddl_commands() c
        JOIN pg_foreign_table t ON c.classid = 'pg_class'::regclass AND c.objid = t.ftrelid
        CROSS JOIN pg_options_to_table(t.ftoptions) o WHERE o.option_name = 'create_if_missing'";
    for row in sql::write(ASKING, &[]).or_raise() {
        let table = Oid::from(row.text(0).or_raise().parse::<u32>().map_err(Error::internal).or_raise());
        if super::kind(table) == Some(Kind::Iceberg) {
            create(table).or_raise();
        }
    }
}

fn create(table: Oid) -> Result<()> {
    let address = super::unlocated(table)?;
    use_up_options(table, &address)?;
    if !address.options.get("create_if_missing").is_some_and(|value| is_true(value)) {
        return Ok(());
    }
    managed::require_unrestricted()?;
    let option = |name: &str| address.options.get(name).cloned().unwrap_or_default();
    let columns = relation::attributes(table).into_iter().map(|column| new_column(table, column.number));
    let definition = Definition {
        columns: columns.collect::<Result<_>>()?,
        partition_by: option("partition_by"),
        sort_by: option("sort_by"),
        format_version: option("format_version").parse().unwrap_or(2),
        properties: crate::pg::models::table_properties(),
    };
    let is_new = create_if_missing(&address, definition)?;
    let source = open(super::latest_address(table)?)?;
    if is_new {
        follow_types(table, &source)?;
    } else {
        let Address { schema_name, table_name, server, .. } = &address;
        let message =
            format!("table \"{schema_name}.{table_name}\" already exists on server \"{}\"", server.name);
        let detail =
            "Its columns, partitioning and sort order are left as they are, and ALTER will not change them.";
        let notice = Error::new(SqlState::DUPLICATE_TABLE, message).detail(detail);
        report::notice(notice.hint(managed::how_to_manage(table)));
    }
    show_layout(table, &source)?;
    if is_new { managed::begin(table, &source.identity) } else { Ok(()) }
}

/// Also spells out the names at the source, so that the foreign table can be renamed.
fn use_up_options(table: Oid, address: &Address) -> Result<()> {
    let mut changes = vec!["DROP create_if_missing".to_owned()];
    changes.extend(address.options.get("format_version").map(|_| "DROP format_version".to_owned()));
    for (option, name) in [("schema_name", &address.schema_name), ("table_name", &address.table_name)] {
        if !address.options.contains_key(option) {
            changes.push(format!("ADD {option} {}", literal(name)));
        }
    }
    alter_locally(table, &format!("OPTIONS ({})", changes.join(", ")))
}

fn open(address: Address) -> Result<Arc<Table>> {
    wait::block_on(Table::open(address, None))
}

/// Says whether it created the table.
fn create_if_missing(address: &Address, definition: Definition) -> Result<bool> {
    let create = || wait::block_on(write::create(address.clone(), definition));
    if source::is_embedded(&address.server.options) {
        let no_file = || Error::internal("a new table has no metadata file");
        return embedded::add_table(address, || create()?.ok_or_else(no_file));
    }
    // A role that may only read gets a refusal from `create` even if the table exists.
    match wait::block_on(source::describe(Kind::Iceberg, vec![address.clone()])) {
        Err(error) if error.state == SqlState::UNDEFINED_TABLE => match create() {
            Err(error) if error.state == SqlState::DUPLICATE_TABLE => Ok(false),
            outcome => outcome.map(|_| true),
        },
        outcome => outcome.map(|_| false),
    }
}

/// Whether the column is `NOT NULL`, and its type as SQL spells it.
fn declaration(table: Oid, attnum: i16) -> Result<(bool, String)> {
    const COLUMN: &str = "
        SELECT attnotnull, format_type(atttypid, atttypmod) FROM pg_attribute WHERE attrelid = $1::oid AND attnum = $2::int";
    let rows = sql::read(Snapshot::Fresh, COLUMN, &[&table.to_u32().to_string(), &attnum.to_string()])?;
    let row = rows.first().ok_or_else(|| Error::internal("a column has been dropped"))?;
    Ok((row.is_true(0), row.text(1)?.to_owned()))
}

/// The Iceberg column for a foreign table's column.
pub fn new_column(table: Oid, attnum: i16) -> Result<NewColumn> {
    let (declared, (is_required, spelled)) = (relation::declared(table, attnum), declaration(table, attnum)?);
    let ty = match spelled.as_str() {
        "numeric" => Some(PLAIN_NUMERIC),
        _ if spelled.starts_with("character varying(") && spelled.ends_with(')') => Some(Type::Text),
        _ => declared.ty,
    };
    let Some(ty) = ty else {
        // SAFETY: a catalog lookup.
        let base = types::base(unsafe { pg_sys::get_atttype(table, attnum) });
        let nearest = match types::of_value(types::element(base).unwrap_or(base)) {
            Type::Opaque(_) => Type::Text,
            known => known,
        };
        let brackets = if types::element(base).is_some() { "[]" } else { "" };
        let nearest = types::sql_name(&nearest).replace("pg_catalog.", "");
        let message = format!("column \"{}\" has type {spelled}, which Iceberg lacks", declared.name);
        return Err(Error::unsupported(message).hint(format!("Declare it as {nearest}{brackets}.")));
    };
    Ok(NewColumn { name: declared.remote_name, ty, is_required, comment: None })
}

/// Retypes the columns that cannot hold all that another engine may write to their fields.
fn follow_types(table: Oid, source: &Table) -> Result<()> {
    relation::attributes(table).iter().try_for_each(|column| follow_type(table, column.number, source))
}

pub fn follow_type(table: Oid, attnum: i16, source: &Table) -> Result<()> {
    let column = relation::declared(table, attnum);
    let field = source.fields.iter().find(|field| field.name == column.remote_name);
    let Some(stored) = field.and_then(|field| field.ty.as_ref()) else { return Ok(()) };
    let (name, new) = (&column.name, types::sql_name(stored));
    let notice = |message| Error::new(SqlState::DATATYPE_MISMATCH, message);
    if column.ty == Some(Type::Numeric) {
        let detail = "Values read back with that scale, and one with more digits is an error.";
        report::notice(notice(format!("column \"{name}\" is stored as {new}")).detail(detail));
    } else if !column.ty.is_some_and(|declared| holds(&declared, stored)) {
        let (_, old) = declaration(table, attnum)?;
        alter_locally(table, &format!("ALTER COLUMN {} TYPE {new}", identifier(name)))?;
        let new = new.replace("pg_catalog.", "");
        report::notice(notice(format!("column \"{name}\" has type {new}, since Iceberg lacks {old}")));
    }
    Ok(())
}
