//! What a role would see of a table, and why: the most that any way to its rows gives.
//!
//! Postgres's privileges say which ways are open to the role. What comes through a way that Weir
//! masks is asked of the code that decides real reads.

use pgrx::iter::TableIterator;
use pgrx::pg_sys::Oid;
use pgrx::{name, pg_extern};
use serde::Deserialize;

use super::reader::{self, Reader};
use super::relation;
use super::store::Store;
use crate::error::{Error, Result};
use crate::govern::policy::Decision;
use crate::pg::report::OrRaise;
use crate::pg::sql::{self, Snapshot};

const NO_PRIVILEGE: &str = "Postgres grants the role no SELECT on it";

/// From least to most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Level {
    Nothing,
    Part,
    All,
}

/// What the role gets, and the reason.
type Verdict = (Level, String);

/// A row of `weir.open_ways`.
#[derive(Deserialize)]
struct Way {
    /// `None` for the table itself and its masking view, which need no mention.
    through: Option<String>,
    attnames: Vec<String>,
    masked: bool,
    /// Whose grants count: the role's, or those of a materialised view's owner.
    reader: u32,
    limited_by: Option<Limit>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Limit {
    Weir,
    Postgres,
    Partition,
}

#[pg_extern]
fn explain_access(
    table: Oid,
    role: Oid,
) -> TableIterator<'static, (name!(column_name, Option<String>), name!(access, String), name!(reason, String))>
{
    reader::require_steward().or_raise();
    sql::write("SELECT weir.require_governable($1::oid)", &[&table.to_u32().to_string()]).or_raise();
    let names: Vec<_> = relation::attributes(table).into_iter().map(|attribute| attribute.name).collect();
    let (rows, columns) = verdicts(table, role, &names).or_raise();
    let line =
        |name, (level, reason): Verdict, words: [&str; 3]| (name, words[level as usize].to_owned(), reason);
    let mut lines = vec![line(None, rows, ["no rows", "some rows", "all rows"])];
    for (name, verdict) in names.into_iter().zip(columns) {
        lines.push(line(Some(name), verdict, ["closed", "masked", "raw"]));
    }
    TableIterator::new(lines)
}

/// For the rows, and for each of the columns.
fn verdicts(table: Oid, role: Oid, names: &[String]) -> Result<(Verdict, Vec<Verdict>)> {
    let store = Store::open();
    // A role that does not exist is an error, even where no way is open to it.
    Reader::hypothetical(role).before(&store, table)?;
    let (mut best_rows, mut best_columns) = (None, vec![None; names.len()]);
    for way in open_ways(table, role)? {
        let decision = Reader::hypothetical(way.reader.into()).before(&store, table)?;
        let keep_better = |best: &mut Option<Verdict>, verdict: Result<Verdict>| {
            let (level, reason) = verdict.unwrap_or_else(refused);
            if best.as_ref().is_none_or(|(known, _)| *known < level) {
                let through =
                    way.through.as_ref().map(|name| format!("through {name}: ")).unwrap_or_default();
                *best = Some((level, through + &reason));
            }
        };
        let rows = match way.limited_by {
            Some(Limit::Weir) => rows(&store, &decision),
            Some(Limit::Postgres) => Ok((Level::Part, "Postgres's own row security applies".to_owned())),
            Some(Limit::Partition) => Ok((Level::Part, "the rows of a partition or child table".to_owned())),
            None => Ok((Level::All, "no rule of Weir's limits the rows of a raw reader".to_owned())),
        };
        for (name, best) in
            names.iter().zip(&mut best_columns).filter(|(name, _)| way.attnames.contains(name))
        {
            let verdict = match &rows {
                Err(refusal) => Err(refusal.clone()),
                Ok(_) if way.masked => column(&store, &decision, name),
                Ok(_) => Ok((Level::All, "Postgres grants the role SELECT, and no mask applies".to_owned())),
            };
            keep_better(best, verdict);
        }
        keep_better(&mut best_rows, rows);
    }
    let or_nothing =
        |best: Option<Verdict>| best.unwrap_or_else(|| (Level::Nothing, NO_PRIVILEGE.to_owned()));
    Ok((or_nothing(best_rows), best_columns.into_iter().map(or_nothing).collect()))
}

fn refused(error: Error) -> Verdict {
    (Level::Nothing, format!("{}. {}", error.message, error.detail.unwrap_or_default()).trim_end().to_owned())
}

/// The direct ways come first, so that among equals they give the reason.
fn open_ways(table: Oid, role: Oid) -> Result<Vec<Way>> {
    const WAYS: &str = "
        SELECT to_json(w) FROM weir.open_ways($1::oid, $2::oid) w ORDER BY through NULLS FIRST, masked DESC";
    let rows = sql::read(Snapshot::Fresh, WAYS, &[&table.to_u32().to_string(), &role.to_u32().to_string()])?;
    rows.iter().map(|row| serde_json::from_str(row.text(0)?).map_err(Error::internal)).collect()
}

fn rows(store: &Store, decision: &Decision) -> Result<Verdict> {
    decision.require_approval()?;
    let mut conditions = Vec::new();
    for scope in decision.scopes(|class| store.row_holders(class))? {
        let values: Vec<_> = scope.values.iter().map(sql::literal).collect();
        conditions.push(format!(
            "{} IN ({}), by class {}",
            sql::identifier(&scope.column),
            values.join(", "),
            scope.class
        ));
    }
    let policies = decision.row_policies(relation::some_role_names)?;
    if !policies.is_empty() && policies.iter().all(|policy| policy.condition != "true") {
        let each: Vec<_> = policies
            .iter()
            .map(|policy| format!("{}, by policy {}", policy.condition, policy.name))
            .collect();
        conditions.push(each.join(", or "));
    }
    Ok(if conditions.is_empty() {
        (Level::All, "no rule limits the role's rows".to_owned())
    } else {
        (Level::Part, conditions.join("; and "))
    })
}

fn column(store: &Store, decision: &Decision, name: &str) -> Result<Verdict> {
    let access = decision.access(name, &mut || store.key())?;
    let raw = access.raw.iter().map(|class| format!("class {class} is raw by an automatic grant"));
    let masked = access.masked.iter().map(|class| {
        let remedy = if decision.grants.revealable.contains(class) {
            "until a reveal"
        } else {
            "and the role has no grant"
        };
        format!("class {class} is masked {remedy}")
    });
    let reasons: Vec<_> = masked.chain(raw).collect();
    Ok(match &access.mask {
        Some(mask) => (Level::Part, format!("{}: {}", mask.name(), reasons.join("; "))),
        None if access.stored.is_some() => (Level::Part, "its model stored masked values".to_owned()),
        None if reasons.is_empty() => {
            (Level::All, format!("class {} has no mask", decision.approved(name)?.class))
        }
        None => (Level::All, reasons.join("; ")),
    })
}
