//! An Iceberg table that ClickHouse reads from the store, with credentials of its own.

use std::sync::Arc;

use super::Table;
use super::connection::Connection;
use super::profile::Profile;
use super::sql::{identifier, string};
use super::types::Stored;
use crate::error::{Error, Result, SqlState};
use crate::iceberg::{self, Handover};
use crate::plan::{Scan, Type};
use crate::source::{Address, Server};

/// The release that the tests compare. Those before it have had wrong answers mended.
const OLDEST_RELEASE: (u32, u32) = (26, 11);

const SETTINGS: [&str; 8] = [
    // Its pruning has dropped rows that match, so Weir lists the files instead.
    "use_iceberg_partition_pruning = 0",
    "use_iceberg_manifest_list_partition_pruning = 0",
    // These two have failed on files from before a column was added.
    "optimize_move_to_prewhere = 0",
    "optimize_functions_to_subcolumns = 0",
    // A file that is empty or missing must be an error.
    "s3_skip_empty_files = 0",
    "s3_ignore_file_doesnt_exist = 0",
    // Neither a directory's name nor a snapshot's summary may stand in for the files.
    "use_hive_partitioning = 0",
    "optimize_trivial_count_query = 0",
];

/// A longer list of files is not sent. ClickHouse then skips by each file's footer.
const MAX_LIST_BYTES: usize = 100_000;

#[derive(Debug)]
pub struct Lake {
    table: Arc<iceberg::Table>,
    handover: Handover,
}

impl Lake {
    /// The table as an item of `FROM`, and the conditions on its files.
    pub(super) fn source(&self, alias: &str, pruned_for: Option<&Scan>) -> (String, Vec<String>) {
        // Whatever the manifests say by the time ClickHouse reads them, it stays in the directory.
        let directory = string(&self.handover.directory);
        let mut filters =
            vec![format!("startsWith({alias}._path, {directory}) AND position({alias}._path, '/../') = 0")];
        if let Some(names) = pruned_for.and_then(|scan| self.table.file_names(scan)) {
            // No file has an empty name, and a list must have an item.
            let names: Vec<_> =
                [""].into_iter().chain(names.iter().map(String::as_str)).map(string).collect();
            let listed = format!("{alias}._file IN ({})", names.join(", "));
            filters.extend((listed.len() <= MAX_LIST_BYTES).then_some(listed));
        }
        let from = format!("{} AS {alias}", self.function());
        match self.pin() {
            None => (from, filters),
            Some(pin) => {
                let filters = filters.join(" AND ");
                (format!("(SELECT * FROM {from} WHERE {filters} SETTINGS {pin}) AS {alias}"), Vec::new())
            }
        }
    }

    fn function(&self) -> String {
        let option = |name| self.table.address.server.options.get(name);
        let call = match option("executor_cluster") {
            Some(cluster) => format!("icebergS3Cluster({}, ", string(cluster)),
            None => "icebergS3(".to_owned(),
        };
        format!(
            "{call}{}, filename = {}, SETTINGS iceberg_metadata_file_path = {})",
            identifier(option("executor_collection").map_or("", String::as_str)),
            string(&self.handover.relative_directory),
            string(&format!("metadata/{}", self.handover.metadata_file)),
        )
    }

    /// The settings that choose the snapshot, where the metadata file's name does not.
    fn pin(&self) -> Option<String> {
        // ClickHouse remembers a metadata file by its name alone.
        let cache =
            if self.handover.is_named_uniquely { "" } else { ", use_iceberg_metadata_files_cache = 0" };
        self.handover.snapshot_id.map(|id| format!("iceberg_snapshot_id = {id}{cache}"))
    }

    /// Reads one row's path, which shows that ClickHouse answers and finds the very same table.
    async fn try_out(&self, executor: &Server) -> Result<Profile> {
        let settings = SETTINGS.into_iter().map(str::to_owned).chain(self.pin()).collect::<Vec<_>>();
        let sql = format!(
            "SELECT [{}, toString(getSetting('iceberg_snapshot_id') != 0 OR \
             getSetting('iceberg_timestamp_ms') != 0), (SELECT _path FROM {} LIMIT 1 SETTINGS {})]",
            Profile::sql(),
            self.function(),
            settings.join(", "),
        );
        let rows = Connection::to(executor)?.rows(&sql).await;
        let row = rows.map_err(|failure| failure.report(&executor.name))?.concat();
        let [profile, travels, path] = row.as_slice() else {
            return Err(super::failure::not_clickhouse(&executor.name));
        };
        let mut profile = Profile::parse(profile, &executor.name)?;
        let obstacle = if profile.release < OLDEST_RELEASE {
            format!("is older than ClickHouse {}.{}", OLDEST_RELEASE.0, OLDEST_RELEASE.1)
        } else if travels != "0" {
            "has a user whose settings choose a snapshot".to_owned()
        } else if !self.table.has_data_file(path) {
            "finds the table's files under other paths".to_owned()
        } else {
            profile.settings.extend(SETTINGS.map(str::to_owned));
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
