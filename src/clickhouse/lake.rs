//! An Iceberg table whose data files ClickHouse reads from the store, with credentials of its own.
//!
//! Weir names each file, so ClickHouse reads no metadata, and cannot choose another snapshot.

use std::fmt::Write;
use std::sync::Arc;

use super::Table;
use super::connection::Connection;
use super::profile::Profile;
use super::sql::{identifier, string};
use super::types::Stored;
use crate::error::{Error, Result, SqlState};
use crate::iceberg::{self, DataFile, Handover};
use crate::plan::{Node, Scan, ScanColumn, Type};
use crate::source::{self, Address, Server};

/// Earlier releases take a list of files for a pattern, and skip a file that is missing.
const OLDEST_RELEASE: (u32, u32) = (25, 8);

const SETTINGS: [&str; 8] = [
    // A file from before a column was added gives NULL for it.
    "input_format_parquet_allow_missing_columns = 1",
    "input_format_parquet_case_insensitive_column_matching = 0",
    // These two have failed on such files.
    "optimize_move_to_prewhere = 0",
    "optimize_functions_to_subcolumns = 0",
    // A file that is empty or missing must be an error.
    "s3_skip_empty_files = 0",
    "s3_ignore_file_doesnt_exist = 0",
    // A file's name is only a name.
    "use_hive_partitioning = 0",
    "allow_archive_path_syntax = 0",
];

/// Room for the names of some 50,000 files in one statement.
pub const MAX_LISTED_BYTES: usize = 6 << 20;
/// Those, and the rest of the statement.
const MAX_QUERY_BYTES: &str = "8000000";

#[derive(Debug)]
pub struct Lake {
    table: Arc<iceberg::Table>,
    handover: Handover,
}

/// The length of the names of files in a statement.
#[derive(Default)]
pub struct Listed {
    pub bytes: usize,
    /// What they count as against its limits. Whether a statement can be sent must not depend on hidden
    /// rows, so under a row filter all the table's files count.
    pub counted_bytes: usize,
}

impl Listed {
    pub fn beneath(node: &Node) -> Self {
        if let Node::Scan(scan @ Scan { table: source::Table::ClickHouse(table), .. }) = node
            && let Some(lake) = &table.lake
        {
            let bytes = lake.names(&lake.table.files(scan)).len();
            let counted_bytes =
                if scan.hides_rows { lake.names(lake.table.data_files()).len() } else { bytes };
            return Self { bytes, counted_bytes };
        }
        node.inputs().into_iter().map(Self::beneath).fold(Self::default(), |sum, one| Self {
            bytes: sum.bytes + one.bytes,
            counted_bytes: sum.counted_bytes + one.counted_bytes,
        })
    }
}

/// Whether `s3Cluster` reads any table of the subtree. It sends the other nodes only the text of its
/// `SELECT`: they lack the request's sets, and a second `s3Cluster` inside `IN` finds no rows there.
pub fn is_on_cluster(node: &Node) -> bool {
    match node {
        Node::Scan(Scan { table: source::Table::ClickHouse(table), .. }) => {
            table.lake.as_ref().is_some_and(|lake| lake.option("executor_cluster").is_some())
        }
        _ => node.inputs().into_iter().any(is_on_cluster),
    }
}

impl Lake {
    fn option(&self, name: &str) -> Option<&str> {
        self.table.address.server.options.get(name).map(String::as_str)
    }

    /// The files that pruning leaves for a scan, as an item of `FROM`. Without a scan, a mark stands for them.
    pub(super) fn source(&self, alias: &str, pruned_for: Option<&Scan>) -> String {
        let function = match pruned_for.map(|scan| (scan, self.table.files(scan))) {
            None => self.function("{…}", "format = 'Parquet'"),
            Some((scan, files)) if files.is_empty() => format!("null({})", self.structure(scan)),
            Some((scan, files)) => self.reading(&self.names(&files), scan),
        };
        format!("{function} AS {alias}")
    }

    fn reading(&self, names: &str, scan: &Scan) -> String {
        let structure = self.structure(scan);
        self.function(names, &format!("format = 'Parquet', structure = {structure}"))
    }

    /// The files' paths beneath the table's directory, as a part of a URL.
    fn names(&self, files: &[Arc<DataFile>]) -> String {
        let encoded = |file: &Arc<DataFile>| {
            self.handover.beneath(file).bytes().fold(String::new(), |mut name, byte| {
                match byte {
                    b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' | b'/' | b'.' | b'_' | b'-' | b'=' => {
                        name.push(byte.into())
                    }
                    // Writing to a string cannot fail.
                    _ => drop(write!(name, "%{byte:02X}")),
                }
                name
            })
        };
        match files {
            [file] => encoded(file),
            _ => format!("{{{}}}", Vec::from_iter(files.iter().map(encoded)).join(",")),
        }
    }

    fn function(&self, names: &str, format: &str) -> String {
        let call = match self.option("executor_cluster") {
            Some(cluster) => format!("s3Cluster({}, ", string(cluster)),
            None => "s3(".to_owned(),
        };
        format!(
            "{call}{}, filename = {}, compression = 'none', {format})",
            identifier(self.option("executor_collection").unwrap_or_default()),
            string(&format!("{}{names}", self.handover.relative_directory)),
        )
    }

    /// The columns that the scan reads, in the types that `Term::in_lake` expects.
    fn structure(&self, scan: &Scan) -> String {
        let column = |read: &ScanColumn| {
            let field = &self.table.fields[read.field];
            let ty = match field.ty.as_ref()? {
                Type::Bool => "Bool".to_owned(),
                // Release 25.8 refuses a date after 2299, and takes a UUID's bytes for text.
                Type::Int4 | Type::Date => "Int32".to_owned(),
                Type::Uuid => "FixedString(16)".to_owned(),
                Type::Int8 => "Int64".to_owned(),
                Type::Float4 => "Float32".to_owned(),
                Type::Float8 => "Float64".to_owned(),
                Type::Decimal { precision, scale } => format!("Decimal({precision}, {scale})"),
                Type::Text => "String".to_owned(),
                Type::Timestamp | Type::Timestamptz => "DateTime64(6, 'UTC')".to_owned(),
                _ => return None,
            };
            Some(format!("{} Nullable({ty})", identifier(&field.name)))
        };
        let mut columns = Vec::from_iter(scan.columns.iter().filter_map(column));
        columns.sort();
        columns.dedup();
        if columns.is_empty() {
            // A table must have a column, which the files may lack.
            columns.push("`no column` Nullable(Int32)".to_owned());
        }
        string(&columns.join(", "))
    }

    /// Asks for one file's path, which shows that ClickHouse answers and finds the very same table.
    async fn try_out(&self, executor: &Server) -> Result<Profile> {
        let connection = Connection::to(executor)?;
        // No service that sleeps can be an executor, and the engine can do without one.
        connection.note_answer();
        let row = async |sql: String, settings: &[&str]| -> Result<String> {
            let rows = connection.rows_under(&sql, settings).await;
            Ok(rows.map_err(|failure| failure.report(&executor.name))?.concat().concat())
        };
        let first = self.table.data_files().get(..1).unwrap_or_default();
        let source = self.function(&self.names(first), "format = 'One', structure = 'dummy UInt8'");
        let (profile, path) = futures::join!(
            row(format!("SELECT [{}]", Profile::sql()), &[]),
            row(format!("SELECT [_path] FROM {source} LIMIT 1"), &SETTINGS)
        );
        let mut profile = Profile::parse(&profile?, &executor.name)?;
        let obstacle = if profile.release < OLDEST_RELEASE {
            format!("is older than ClickHouse {}.{}", OLDEST_RELEASE.0, OLDEST_RELEASE.1)
        } else if !self.table.has_data_file(&path?) {
            "finds the table's files under other paths".to_owned()
        } else {
            profile.settings.extend(SETTINGS.map(str::to_owned));
            profile.request_settings.push(("max_query_size", MAX_QUERY_BYTES));
            return Ok(profile);
        };
        Err(Error::new(
            SqlState::NOT_IN_PREREQUISITE_STATE,
            format!("server \"{}\" {obstacle}", executor.name),
        ))
    }
}

impl Table {
    /// Fields keep their positions. Only those that pass `check_handover` may be read.
    pub async fn in_lake(
        table: Arc<iceberg::Table>,
        handover: Handover,
        executor: Arc<Server>,
    ) -> Result<Arc<Self>> {
        // ClickHouse's credentials must give no role what its own would not.
        table.try_data().await?;
        let lake = Lake { table: table.clone(), handover };
        let stored = |ty: &Type| match ty {
            Type::Timestamp => Some(Stored::DateTime64(6)),
            ty => super::sql::least_capable(ty),
        };
        Ok(Arc::new(Self {
            profile: Arc::new(lake.try_out(&executor).await?),
            address: Address { server: executor, ..table.address.clone() },
            identity: table.identity.clone(),
            stored: table.fields.iter().map(|field| field.ty.as_ref().and_then(stored)).collect(),
            fields: table.fields.clone(),
            history: Default::default(),
            merges: false,
            local: false,
            rows: table.rows(),
            lake: Some(lake),
            definition: Default::default(),
        }))
    }
}
