//! Whether ClickHouse reads a table as Weir does, and what tells it which version to read.
//!
//! This is an allowlist: it passes only what the tests compare. `docs/scale-out.md` says what
//! ClickHouse does with the rest.

use std::sync::Arc;

use super::schema::{NestedField, Primitive};
use super::{Table, stores};
use crate::error::Result;
use crate::plan::calendar::DAY_MICROS;
use crate::plan::{Declined, Scan, Value};

/// The years 0 to 9999, in days since 1970.
const DAYS: std::ops::RangeInclusive<i64> = -719_528..=2_932_896;

/// One version of a table, as another reader finds it.
#[derive(Debug)]
pub struct Handover {
    /// The table's directory, as `bucket/path/`. It holds every data file.
    pub directory: String,
    /// The same directory beneath the location that was asked about.
    pub relative_directory: String,
    /// Its name in the table's `metadata` directory.
    pub metadata_file: String,
    /// Whether no other version could come to have that name.
    pub is_named_uniquely: bool,
    /// `None` if the name alone decides it.
    pub snapshot_id: Option<i64>,
}

/// Text that means the same in a URL, a glob and a path.
fn is_plain(path: &str) -> bool {
    path.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/._-=".contains(&byte))
}

fn has_uuid(name: &str) -> bool {
    (0..name.len()).filter_map(|at| name.get(at..at + 36)).any(|part| uuid::Uuid::try_parse(part).is_ok())
}

/// A location in S3, as `bucket/path`. Other readers may take `//` for `/`.
fn in_s3(location: &str) -> Option<&str> {
    matches!(stores::locate(location), Ok((stores::Bucket::S3(_), _)))
        .then_some(location.split_once("://")?.1)
        .filter(|path| !path.contains("//"))
}

impl Table {
    /// For a reader that reaches all beneath `root`.
    pub fn handover(&self, root: &str) -> Result<Handover, Declined> {
        let (metadata, contents) = (&self.metadata, &self.contents);
        let directory = format!("{}/", metadata.location.trim_end_matches('/'));
        let root = format!("{}/", in_s3(root).unwrap_or(root).trim_end_matches('/'));
        let Some((in_store, relative)) = in_s3(&directory)
            .filter(|_| !self.address.options.contains_key("relocate_from"))
            .and_then(|in_store| Some((in_store, in_store.strip_prefix(&root)?)))
        else {
            return Declined::because("is not beneath executor_location");
        };
        // Otherwise whoever may write one directory could claim its parent, and so its neighbours.
        let metadata_file = self.metadata_location().and_then(|file| file.strip_prefix(&directory));
        let metadata_file = metadata_file.and_then(|file| file.strip_prefix("metadata/"));
        let metadata_file = metadata_file.filter(|name| !name.contains('/')).unwrap_or_default();
        let is_inside = |path: &str| path.starts_with(&directory) && in_s3(path).is_some();
        let files = || contents.data_files.iter();
        let is_committed = Arc::ptr_eq(metadata, &self.opened.0) && Arc::ptr_eq(contents, &self.opened.1);

        let obstacles = [
            (!is_committed || !self.deleted.is_empty(), "has changes that are not committed"),
            (contents.rows == 0, "has no rows"),
            (metadata.format_version > 2, "has format version 3"),
            (!contents.delete_files.is_empty(), "has delete files"),
            (metadata.name_mapping.is_some(), "has a name mapping"),
            (files().any(|file| file.format != "Parquet" || file.is_encrypted), "is not all plain Parquet"),
            (
                metadata_file.is_empty() || !files().all(|file| is_inside(&file.path)),
                "has files outside its directory",
            ),
            (!is_plain(in_store) || !is_plain(metadata_file), "has special characters in its location"),
            (
                self.columns.iter().any(|column| ["_path", "_file"].contains(&column.name.as_str())),
                "has a column named _path or _file",
            ),
        ];
        if let Some((_, obstacle)) = obstacles.into_iter().find(|(applies, _)| *applies) {
            return Declined::because(obstacle);
        }
        let is_named_uniquely = has_uuid(metadata_file);
        Ok(Handover {
            directory: in_store.to_owned(),
            relative_directory: relative.to_owned(),
            metadata_file: metadata_file.to_owned(),
            is_named_uniquely,
            snapshot_id: (self.snapshot_id)
                .filter(|id| !is_named_uniquely || metadata.current_snapshot_id != Some(*id)),
        })
    }

    /// Declines unless ClickHouse gives this field's values as Weir does.
    pub fn check_handover(&self, handover: &Handover, field: usize) -> Result<(), Declined> {
        let Some(column) = self.columns.get(field) else { return Declined::because("is being changed") };
        match self.obstacle(handover, field, column) {
            Some(obstacle) => Declined::because(format!("has column \"{}\" {obstacle}", column.name)),
            None => Ok(()),
        }
    }

    fn obstacle(&self, handover: &Handover, field: usize, column: &NestedField) -> Option<&'static str> {
        use Primitive::*;
        let units_per_day = match column.ty.primitive() {
            Some(Boolean | Int | Long | Float | Double | Decimal { .. } | String | Uuid) => None,
            Some(Date) => Some(1),
            Some(Timestamp | Timestamptz) => Some(DAY_MICROS),
            _ => return Some("of a type that ClickHouse reads differently"),
        };
        let lacks_column = |file: &Arc<super::DataFile>| {
            file.identity(column.id).is_some() && file.metrics(column.id).nulls.is_none()
        };
        if column.name.contains('.') {
            Some("with a dot in its name")
        } else if column.initial_default.is_some() {
            Some("with a default for older files")
        } else if !self.metadata.never_changed(column) {
            Some("that has been renamed, retyped or replaced")
        // Given a snapshot's id, ClickHouse reads under that snapshot's schema.
        } else if handover.snapshot_id.is_some_and(|id| !self.metadata.snapshot_has(id, column.id)) {
            Some("that is newer than the snapshot")
        } else if self.contents.data_files.iter().any(lacks_column) {
            Some("whose values may be only in its partitions")
        } else if units_per_day.is_some_and(|units| !self.lies_in_common_years(field, units)) {
            Some("that is not known to lie in the years 0 to 9999")
        } else {
            None
        }
    }

    fn lies_in_common_years(&self, field: usize, units_per_day: i64) -> bool {
        let statistics = self.statistics(field);
        match statistics.bounds {
            Some((Value::Int(least), Value::Int(greatest))) => {
                [least, greatest].iter().all(|bound| DAYS.contains(&bound.div_euclid(units_per_day)))
            }
            _ => statistics.nulls == Some(self.contents.rows),
        }
    }

    /// Fails unless the store lets this role's own credentials read the table's data.
    pub async fn try_data(&self) -> Result<()> {
        let Some(file) = self.contents.data_files.first() else { return Ok(()) };
        let first_byte = self.storage.range(&file.path, 0..1).await;
        first_byte.map(drop).map_err(|error| self.storage.blame(&file.path, error))
    }

    /// Whether a data file is at `bucket/path`.
    pub fn has_data_file(&self, path: &str) -> bool {
        let mut paths = self.contents.data_files.iter().filter_map(|file| file.path.split_once("://"));
        paths.any(|(_, known)| known == path)
    }

    /// The names of [`Table::files`], unless those are all the files, or a name is not plain.
    pub fn file_names(&self, scan: &Scan) -> Option<Vec<String>> {
        let files = Some(self.files(scan)).filter(|files| files.len() < self.file_count())?;
        let names = files.iter().map(|file| file.path.rsplit('/').next().filter(|name| is_plain(name)));
        names.map(|name| name.map(str::to_owned)).collect()
    }
}
