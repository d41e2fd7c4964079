//! `DEFAULT` in one of several rows of `VALUES`, and a column that an INSERT into a parent leaves out.
//! Where the table has no default, Postgres puts NULL there, and the source would store that in place
//! of its own default.

use std::collections::BTreeSet;

use pgrx::pg_sys::{self, CmdType, Oid, PlannedStmt, Query, RTEKind};

use crate::error::{Error, Result};
use crate::govern::guard;
use crate::pg::govern::masked::kept;
use crate::pg::govern::{self, relation};
use crate::pg::tree::{self, Tree};
use crate::pg::{query, sources, wait};
use crate::source::Table;

/// A column's number in another table of its family.
fn counterpart(table: Oid, attnum: i16, other: Oid) -> Option<i16> {
    relation::column_named(other, &relation::column_name(table, attnum)).map(|(attnum, ..)| attnum)
}

/// The plan's INSERTs into a table, as they were before planning.
fn inserts(plan: &PlannedStmt, table: Oid) -> Vec<&'static Query> {
    let Some(statement) = kept::carried(plan).flatten() else { return Vec::new() };
    // Writes stand only at the top of a statement, or in its WITH.
    let ctes = tree::items::<pg_sys::CommonTableExpr>(statement.cteList).into_iter();
    let blocks = ctes.filter_map(|cte| tree::get::<Query, _>(cte.ctequery).map(|block| &*block));
    let is_insert = |block: &&Query| {
        let target = query::entry(block, block.resultRelation as usize);
        block.commandType == CmdType::CMD_INSERT && target.is_some_and(|entry| entry.relid == table)
    };
    blocks.chain([statement]).filter(is_insert).collect()
}

/// Whether rows that reach a partition have a value for its column: the statement's, a default of the
/// parent or of a view, or the NULL that its constraints were tested on. `None` if only the list of
/// columns can tell, as for COPY.
pub fn comes_from_parent(plan: Option<&PlannedStmt>, parent: Oid, table: Oid, attnum: i16) -> Option<bool> {
    let own = counterpart(table, attnum, parent).filter(|_| !super::is_constrained(table, attnum));
    let (Some(own), opened) = (own, relation::open(parent)) else { return Some(true) };
    // SAFETY: an open relation, and one of its columns. A generated one has a default too.
    if !unsafe { pg_sys::build_column_default(opened.as_ptr(), own.into()) }.is_null() {
        return Some(true);
    }
    let (blocks, gives) = (inserts(plan?, parent), |block: &&Query| {
        query::outputs(block).iter().any(|target| target.resno == own)
    });
    let count = blocks.iter().filter(|block| gives(block)).count();
    (!blocks.is_empty() && (count == 0 || count == blocks.len())).then_some(count > 0)
}

/// Refuses `DEFAULT` among several rows if the source has a default for that column. The statement
/// inserts into `named`, which is `relation` or its parent.
pub fn check(named: Oid, relation: Oid, plan: &PlannedStmt) -> Result<()> {
    let nulled = inserts(plan, named).into_iter().flat_map(nulled);
    let attnums: BTreeSet<_> = nulled.filter_map(|attnum| counterpart(named, attnum, relation)).collect();
    if attnums.is_empty() {
        return Ok(());
    }
    let table = wait::block_on(Table::open(sources::address(relation)?, None))?;
    for column in guard::columns(&govern::bind(relation, &Vec::from_iter(attnums))?, &table)? {
        let has_default = match table.clone() {
            Table::Iceberg(table) => table.has_write_default(column.field),
            Table::ClickHouse(table) => {
                wait::block_on(async move { table.declares_default(column.field).await })?
            }
        };
        if has_default {
            let (name, table) = (&column.name, relation::label(relation));
            let message = format!(
                "cannot use DEFAULT for column \"{name}\" of foreign table \"{table}\" in several rows of VALUES"
            );
            return Err(Error::unsupported(message)
                .detail("Only the source knows that default, and a statement gives a column in all its rows or in none.")
                .hint("Insert those rows with a statement that leaves the column out, or give the foreign table a default."));
        }
    }
    Ok(())
}

/// The columns for which an INSERT's `VALUES` has a NULL with no place in the statement's text.
fn nulled(block: &Query) -> Vec<i16> {
    let is_nulled = |target: &&mut pg_sys::TargetEntry| {
        let Some(var) = query::value(target).get::<pg_sys::Var>() else { return false };
        let values =
            query::entry(block, var.varno as usize).filter(|entry| entry.rtekind == RTEKind::RTE_VALUES);
        let rows = values.into_iter().flat_map(|entry| tree::trees(entry.values_lists));
        let cell = |row: Tree| tree::nth(row.ptr(), var.varattno as usize - 1)?.get::<pg_sys::Const>();
        rows.filter_map(cell).any(|value| value.constisnull && value.location < 0)
    };
    query::outputs(block).into_iter().filter(is_nulled).map(|target| target.resno).collect()
}
