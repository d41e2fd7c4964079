//! What Iceberg and ClickHouse tables have in common. Nothing here or in either source calls
//! Postgres: `pg` copies all they need into an [`Address`] first.

pub mod names;
pub mod options;
mod shape;
pub mod validate;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

pub use self::shape::Shape;
use crate::engine::cache::Cache;
use crate::error::{Error, Result, SqlState};
use crate::plan::{Type, Value};
use crate::{clickhouse, iceberg};

pub type Options = BTreeMap<String, String>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Iceberg,
    ClickHouse,
}

impl Kind {
    pub const ALL: [Self; 2] = [Self::Iceberg, Self::ClickHouse];

    /// The name of its foreign-data wrapper.
    pub fn wrapper(self) -> &'static str {
        match self {
            Self::Iceberg => "weir_iceberg",
            Self::ClickHouse => "weir_clickhouse",
        }
    }
}

/// Whether a server with these options keeps its catalog in Postgres.
pub fn is_embedded(options: &Options) -> bool {
    options.get("type").is_some_and(|catalog| catalog == "postgres")
}

/// A foreign server as one role reaches it. Equal servers may share connections.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Server {
    pub name: String,
    pub kind: Kind,
    /// The server's options, then the user mapping's, with secrets in the clear.
    pub options: Options,
}

impl Server {
    pub fn missing_table(&self, schema_name: &str, table_name: &str) -> Error {
        let message =
            format!("table \"{schema_name}.{table_name}\" does not exist on server \"{}\"", self.name);
        Error::new(SqlState::UNDEFINED_TABLE, message)
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

/// Where a table is, and which version of it to read.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    pub server: Arc<Server>,
    pub schema_name: String,
    pub table_name: String,
    /// The foreign table's qualified name, for messages and EXPLAIN.
    pub label: String,
    /// The foreign table's options.
    pub options: Options,
    /// The current metadata file, for an attached table or one in the embedded catalog.
    pub metadata_location: Option<String>,
    /// `weir.as_of`, in microseconds since 1970.
    pub as_of_micros: Option<i64>,
}

impl Address {
    /// Without a metadata file or a time.
    pub fn new(
        server: Arc<Server>,
        schema_name: String,
        table_name: String,
        label: String,
        options: Options,
    ) -> Self {
        Self { server, schema_name, table_name, label, options, metadata_location: None, as_of_micros: None }
    }

    /// Whether it names the version of a table that writes go to.
    pub fn is_present(&self) -> bool {
        self.as_of_micros.is_none()
            && !["metadata_location", "snapshot_id"].iter().any(|option| self.options.contains_key(*option))
            && self.options.get("ref").is_none_or(|name| name == "main")
    }
}

/// A top-level column at the source.
#[derive(Clone, Debug)]
pub struct Field {
    pub name: String,
    /// What stays the same while it is the same column: Iceberg's field id, ClickHouse's name.
    pub identity: String,
    /// The type in the source's own words, with all nested fields (and, in Iceberg, their ids).
    pub remote_type: String,
    /// `None` for a type that Weir cannot read. Unsigned 64-bit integers are decimals of scale 0.
    pub ty: Option<Type>,
    pub comment: Option<String>,
}

/// What is known of one column without reading it. Bounds hold for every row, or are absent.
#[derive(Clone, Debug, Default)]
pub struct ColumnStatistics {
    pub bounds: Option<(Value, Value)>,
    pub nulls: Option<u64>,
    /// An estimate.
    pub distinct: Option<f64>,
}

/// A table as one statement sees it.
#[derive(Clone, Debug)]
pub enum Table {
    Iceberg(Arc<iceberg::Table>),
    ClickHouse(Arc<clickhouse::Table>),
}

impl Table {
    /// Asks the source, under the address's own credentials, for the table's present state.
    pub async fn open(address: Address, cache: Option<Arc<Cache>>) -> Result<Self> {
        Ok(match address.server.kind {
            Kind::Iceberg => Self::Iceberg(iceberg::Table::open(address, cache).await?),
            Kind::ClickHouse => Self::ClickHouse(clickhouse::Table::open(address).await?),
        })
    }

    pub fn address(&self) -> &Address {
        match self {
            Self::Iceberg(table) => &table.address,
            Self::ClickHouse(table) => &table.address,
        }
    }

    /// What stays the same while it is the same table, and changes when it is recreated.
    pub fn identity(&self) -> &str {
        match self {
            Self::Iceberg(table) => &table.identity,
            Self::ClickHouse(table) => &table.identity,
        }
    }

    /// Whether a review of the table with this identity holds for this one.
    pub fn has_identity(&self, identity: Option<&str>) -> bool {
        match self {
            Self::Iceberg(table) => identity == Some(&table.identity),
            Self::ClickHouse(table) => identity.is_some_and(|identity| table.has_identity(identity)),
        }
    }

    pub fn fields(&self) -> &[Field] {
        match self {
            Self::Iceberg(table) => &table.fields,
            Self::ClickHouse(table) => &table.fields,
        }
    }

    /// Text may hold any document.
    pub fn shape(&self, field: usize) -> Shape {
        match self {
            _ if self.fields()[field].ty == Some(Type::Text) => Shape::Any,
            Self::Iceberg(table) => table.shape(field),
            Self::ClickHouse(table) => table.shape(field),
        }
    }

    /// Whether a row that gives the field no value may get another than NULL.
    pub fn has_default(&self, field: usize) -> bool {
        match self {
            Self::Iceberg(table) => table.has_write_default(field),
            Self::ClickHouse(_) => true,
        }
    }

    /// An estimate.
    pub fn rows(&self) -> f64 {
        match self {
            Self::Iceberg(table) => table.rows(),
            Self::ClickHouse(table) => table.rows(),
        }
    }

    pub fn statistics(&self, field: usize) -> ColumnStatistics {
        match self {
            Self::Iceberg(table) => table.statistics(field),
            Self::ClickHouse(table) => table.statistics(field),
        }
    }
}

/// A table's definition, as `IMPORT FOREIGN SCHEMA` needs it.
#[derive(Clone, Debug)]
pub struct Description {
    pub name: String,
    pub comment: Option<String>,
    pub fields: Vec<Field>,
}

/// The names of the tables in one remote schema. The embedded catalog is not remote.
pub async fn list_tables(server: Arc<Server>, schema_name: String) -> Result<Vec<String>> {
    match server.kind {
        Kind::Iceberg => iceberg::list_tables(server, schema_name).await,
        Kind::ClickHouse => clickhouse::list_tables(server, schema_name).await,
    }
}

/// The definitions of some tables of one server.
pub async fn describe(kind: Kind, addresses: Vec<Address>) -> Result<Vec<Description>> {
    match kind {
        Kind::Iceberg => iceberg::describe(addresses).await,
        Kind::ClickHouse => clickhouse::describe(addresses).await,
    }
}

/// Tries each step of a connection in turn, and gives each step's name and outcome.
pub async fn check(server: Arc<Server>) -> Vec<(&'static str, Result<String>)> {
    match server.kind {
        Kind::Iceberg => iceberg::check(server).await,
        Kind::ClickHouse => clickhouse::check(server).await,
    }
}
