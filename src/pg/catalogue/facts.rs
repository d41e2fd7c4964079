//! A foreign table's size and age, as far as the current user may know them.

use std::collections::HashMap;

use pgrx::datum::JsonB;
use pgrx::pg_extern;
use pgrx::pg_sys::Oid;

use crate::error::Result;
use crate::iceberg;
use crate::pg::executor::tables::Pins;
use crate::pg::report::OrRaise;
use crate::pg::{govern, sources, wait};
use crate::source::Table;

/// Bytes depend on masked values, so only stewards get them, as with `weir.files`.
#[pg_extern]
fn source_facts(table: Oid) -> JsonB {
    JsonB(facts(table).or_raise())
}

fn facts(relation: Oid) -> Result<serde_json::Value> {
    sources::require_reader(relation)?;
    let policy = govern::bind(relation, &[])?;
    let table = Pins::default().open(&[relation])?.remove(0);
    if !table.has_identity(policy.identity.as_deref()) {
        return Err(policy.subject.replaced_table());
    }
    let (sees_all_rows, is_steward) = (!policy.hides_rows(), policy.subject.is_steward);
    let [rows, bytes, changed_at_s] = match table {
        Table::Iceberg(table) => [
            Some(table.rows() as u64),
            is_steward.then(|| table.file_listing().iter().map(|file| file.size_bytes).sum()),
            changed_at_s(&table),
        ],
        Table::ClickHouse(table) => wait::block_on(async move { table.size_and_age().await })?,
    };
    Ok(serde_json::json!({
        "access": if sees_all_rows { "readable" } else { "some rows" },
        "rows": rows.filter(|_| sees_all_rows),
        "bytes": bytes.filter(|_| is_steward),
        "changed_at": changed_at_s,
    }))
}

/// Compaction makes no data newer.
fn changed_at_s(table: &iceberg::Table) -> Option<u64> {
    let mut snapshots: HashMap<_, _> =
        table.snapshots().into_iter().map(|row| (row.snapshot_id, row)).collect();
    let mut snapshot = snapshots.remove(&table.snapshot_id()?)?;
    while snapshot.operation.as_deref() == Some("replace")
        && let Some(parent) = snapshot.parent_id.and_then(|id| snapshots.remove(&id))
    {
        snapshot = parent;
    }
    u64::try_from(snapshot.committed_at_micros / 1_000_000).ok()
}
