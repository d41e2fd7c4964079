//! The second reader: raw rows from across a table, for the scanner and for ANALYZE.
//!
//! Its callers write the audit record first, and let no value reach a user unmasked.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, new_empty_array};
use arrow::compute::{cast, concat, filter};
use futures::{StreamExt, TryStreamExt, stream};

use super::Governed;
use crate::engine::Context;
use crate::engine::eval::Program;
use crate::error::{Error, Result};
use crate::plan::{Column, ColumnIds, Node, Scan, ScanColumn, Type};
use crate::source::Table;
use crate::{clickhouse, iceberg};

// A sample's cost is bounded whatever the table's length. Each place costs a page of every column,
// and each row group that it draws on is fetched whole.
const MOST_PLACES: usize = 32;
const FEWEST_PLACES: usize = 8;
const MOST_PAGES: usize = 1024;
const MOST_BYTES: u64 = 256 << 20;
const CONCURRENT_READS: usize = 4;

/// At most `rows` raw values of each field, in its type's Arrow form. An unchanged table gives the
/// same rows again.
pub async fn raw(table: Table, fields: Vec<(usize, Type)>, rows: usize) -> Result<Vec<ArrayRef>> {
    let mut ids = ColumnIds::default();
    let column = |(field, ty)| ScanColumn { column: ids.fresh(ty), field, masked: false, personal: false };
    let columns: Vec<_> = fields.into_iter().map(column).collect();
    let output = columns.iter().map(|read| read.column.clone()).collect();
    read(&Scan { table, columns, filters: Vec::new(), output, limit: None, hides_rows: false }, rows).await
}

/// The same for the masked columns of a table that hides no rows.
pub async fn masked(governed: Governed, rows: usize, context: Context) -> Result<Vec<ArrayRef>> {
    let Node::Scan(scan) = &governed.node else {
        return Err(Error::internal("A sample cannot filter rows."));
    };
    let values = read(scan, rows).await?;
    let rows = values.first().map_or(0, Array::len);
    Program::new(&governed.columns, &scan.output, &context)?.run(&values, rows)
}

async fn read(scan: &Scan, rows: usize) -> Result<Vec<ArrayRef>> {
    let pieces = match &scan.table {
        _ if scan.columns.is_empty() => Vec::new(),
        Table::Iceberg(table) => from_files(table, scan, rows).await?,
        Table::ClickHouse(_) => from_server(scan, rows).await?,
    };
    let joined = |(index, column): (usize, &Column)| {
        let arrays: Vec<&dyn Array> = pieces.iter().map(|piece| piece[index].as_ref()).collect();
        Ok(if arrays.is_empty() { new_empty_array(&column.ty.arrow()) } else { concat(&arrays)? })
    };
    scan.output.iter().enumerate().map(joined).collect()
}

/// `wanted` positions below `count`, evenly spread and with both ends among them.
fn spread(count: usize, wanted: usize) -> impl Iterator<Item = usize> {
    let wanted = wanted.min(count);
    (0..wanted).map(move |index| index * (count - 1) / (wanted - 1).max(1))
}

async fn from_files(table: &iceberg::Table, scan: &Scan, rows: usize) -> Result<Vec<Vec<ArrayRef>>> {
    let places = (MOST_PAGES / scan.columns.len()).clamp(FEWEST_PLACES, MOST_PLACES);
    let files = table.files(scan);
    let footers: Vec<_> = spread(files.len(), places).map(|at| table.row_groups(&files[at], scan)).collect();
    let groups: Vec<_> = stream::iter(footers).buffered(places).try_concat().await?;
    let largest = groups.iter().map(iceberg::RowGroup::stored_bytes).max().unwrap_or(0);
    let affordable = ((MOST_BYTES / largest.max(1)) as usize).clamp(2, places);
    let chosen: Vec<_> = spread(groups.len(), affordable).map(|at| &groups[at]).collect();
    let share = rows / chosen.len().max(1);
    let runs_in = |index: usize| {
        runs(chosen[index].rows, share, places / chosen.len(), (index + 1) as f64 / chosen.len() as f64)
    };
    let runs: Vec<_> = (0..chosen.len()).map(runs_in).collect();
    let reads: Vec<_> =
        chosen.iter().zip(&runs).map(|(group, runs)| from_group(table, scan, group, runs)).collect();
    stream::iter(reads).buffered(CONCURRENT_READS).try_collect().await
}

/// About `wanted` of `rows` rows, in `count` runs. Each run lies in its own stretch of the rows, at
/// `phase` between 0 and 1, so that groups which are sorted alike give different rows.
fn runs(rows: usize, wanted: usize, count: usize, phase: f64) -> Vec<Range<usize>> {
    let count = if rows <= wanted { 1 } else { count.clamp(1, wanted.max(1)) };
    let stretch = rows / count;
    let length = (wanted / count).clamp(1, stretch);
    let offset = ((stretch - length) as f64 * phase) as usize;
    (0..count).map(|index| index * stretch + offset).map(|start| start..start + length).collect()
}

async fn from_group(
    table: &iceberg::Table,
    scan: &Scan,
    group: &iceberg::RowGroup,
    runs: &[Range<usize>],
) -> Result<Vec<ArrayRef>> {
    let live = table.live_rows(group).await?;
    let is_live = |row| Some(live.as_ref().is_none_or(|live| live.value(row)));
    let kept: BooleanArray = runs.iter().cloned().flatten().map(is_live).collect();
    let fields: Vec<_> = scan.columns.iter().map(|read| read.field).collect();
    let arrays = table.read_rows(group, &fields, runs).await?;
    let plain =
        |(array, read): (&ArrayRef, &ScanColumn)| Ok(cast(&filter(array, &kept)?, &read.column.ty.arrow())?);
    arrays.iter().zip(&scan.columns).map(plain).collect()
}

async fn from_server(scan: &Scan, rows: usize) -> Result<Vec<Vec<ArrayRef>>> {
    let query = Arc::new(clickhouse::Query::sample(scan, rows)?);
    query.stream().map_ok(|batch| batch.columns().to_vec()).try_collect().await
}
