//! `DEFAULT` in one of several rows of `VALUES`. Where the foreign table has no default, Postgres puts
//! NULL there, and the source would store that in place of its own default.

use std::collections::BTreeSet;

use pgrx::pg_sys::{self, CmdType, Oid, PlannedStmt, Query, RTEKind};

use crate::error::{Error, Result};
use crate::govern::guard;
use crate::pg::govern::masked::kept;
use crate::pg::govern::{self, relation};
use crate::pg::tree::{self, Tree};
use crate::pg::{query, sources, wait};
use crate::source::Table;

/// Refuses such an INSERT if the source has a default for that column.
pub fn check(relation: Oid, plan: &PlannedStmt) -> Result<()> {
    let Some(statement) = kept::carried(plan).flatten() else { return Ok(()) };
    // Writes stand only at the top of a statement, or in its WITH.
    let ctes = tree::items::<pg_sys::CommonTableExpr>(statement.cteList).into_iter();
    let blocks = ctes.filter_map(|cte| tree::get::<Query, _>(cte.ctequery).map(|block| &*block));
    let attnums: BTreeSet<_> = blocks.chain([statement]).flat_map(|block| nulled(block, relation)).collect();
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

/// The columns of `relation` for which the block's `VALUES` has a NULL with no place in the statement's text.
fn nulled(block: &Query, relation: Oid) -> Vec<i16> {
    let target = query::entry(block, block.resultRelation as usize);
    if block.commandType != CmdType::CMD_INSERT || target.is_none_or(|entry| entry.relid != relation) {
        return Vec::new();
    }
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
