//! The tables that a restricted session may not read, even where Postgres would let its user.
//!
//! Masks cover foreign tables and masking views. This covers the ways round them that an owner or a
//! superuser has: the table beneath a masking view, its statistics, and the keys and secrets.

use std::cell::Cell;

use pgrx::pg_guard;
use pgrx::pg_sys::{self, List, Oid};

use super::{audit, reader};
use crate::error::{Error, Result, SqlState};
use crate::pg::sql::{self, Snapshot};
use crate::pg::{report, tree};

/// Takes the relations that the statement names, and all that it reads, through views too.
/// Gives one that is refused, and the masking view to use in its place.
const REFUSED: &str = "
    WITH RECURSIVE beneath (relation) AS (
      SELECT unnest($1::oid[])
      UNION
      SELECT next FROM beneath b, LATERAL (
        SELECT d.refobjid FROM pg_rewrite r JOIN pg_depend d
          ON (d.classid, d.objid, d.refclassid) = ('pg_rewrite'::regclass, r.oid, 'pg_class'::regclass)
        WHERE r.ev_class = b.relation AND NOT EXISTS (SELECT FROM weir.tables WHERE masking_view = r.ev_class)
        UNION ALL
        SELECT inhrelid FROM pg_inherits WHERE inhparent = b.relation) AS step (next)
    ), reached (relation) AS (
      TABLE beneath UNION SELECT inhparent FROM reached JOIN pg_inherits ON inhrelid = relation
    )
    SELECT relation::text, masking_view::text FROM weir.tables
    WHERE relation = ANY (ARRAY(TABLE reached)) AND generated_filter IS NOT NULL
    UNION ALL
    SELECT oid::regclass::text, NULL FROM pg_class WHERE oid = ANY ($2::oid[]) AND (
      oid IN ('pg_statistic'::regclass, 'pg_statistic_ext_data'::regclass, 'pg_user_mapping'::regclass,
              'weir.model_runs'::regclass, 'weir.job_runs'::regclass)
      OR oid = ANY ($1::oid[]) AND relnamespace = ANY ('{pg_catalog,pg_toast,weir}'::regnamespace[])
         AND NOT has_table_privilege('public', oid, 'SELECT'))
    LIMIT 1";

thread_local! {
    static IS_HOOKED: Cell<bool> = const { Cell::new(false) };
    static NEXT_HOOK: Cell<pg_sys::ExecutorCheckPerms_hook_type> = const { Cell::new(None) };
}

/// Called at each restriction, so that no other session pays for it. Tells whether it is the first.
pub fn begin() -> bool {
    if IS_HOOKED.replace(true) {
        return false;
    }
    // SAFETY: hooks are installed on the backend's thread.
    unsafe {
        NEXT_HOOK.set(pg_sys::ExecutorCheckPerms_hook);
        pg_sys::ExecutorCheckPerms_hook = Some(check_permissions);
    }
    true
}

/// The relations that a list of permissions asks to read, each with the role that vouches for it.
macro_rules! reads {
    ($list:expr, $entry:ident) => {
        tree::items::<pg_sys::$entry>($list)
            .into_iter()
            .filter(|entry| {
                entry.requiredPerms & (pg_sys::ACL_SELECT | pg_sys::ACL_UPDATE) as pg_sys::AclMode != 0
            })
            .map(|entry| (entry.relid, entry.checkAsUser))
            .collect()
    };
}

#[cfg(not(feature = "pg15"))]
#[pg_guard]
unsafe extern "C-unwind" fn check_permissions(entries: *mut List, needs: *mut List, raise: bool) -> bool {
    admits(reads!(needs, RTEPermissionInfo), raise)
        // SAFETY: the next hook gets the same arguments.
        && NEXT_HOOK.get().is_none_or(|next| unsafe { pg_sys::ffi::pg_guard_ffi_boundary(|| next(entries, needs, raise)) })
}

#[cfg(feature = "pg15")]
#[pg_guard]
unsafe extern "C-unwind" fn check_permissions(entries: *mut List, raise: bool) -> bool {
    admits(reads!(entries, RangeTblEntry), raise)
        // SAFETY: the next hook gets the same arguments.
        && NEXT_HOOK.get().is_none_or(|next| unsafe { pg_sys::ffi::pg_guard_ffi_boundary(|| next(entries, raise)) })
}

fn admits(reads: Vec<(Oid, Oid)>, raise: bool) -> bool {
    // A parallel worker has no hook, so a function that ran there could read what is refused here.
    // SAFETY: a setting of the backend's own, changed until the transaction ends.
    unsafe {
        if reader::is_restricted() && pg_sys::max_parallel_workers != 0 && !pg_sys::IsInParallelMode() {
            pg_sys::set_config_option(
                c"max_parallel_workers".as_ptr(),
                c"0".as_ptr(),
                pg_sys::GucContext::PGC_USERSET,
                pg_sys::GucSource::PGC_S_SESSION,
                pg_sys::GucAction::GUC_ACTION_LOCAL,
                true,
                0,
                false,
            );
        }
    }
    // Weir's own reads, this one's included, and those of a SECURITY DEFINER function are not the user's.
    // SAFETY: reads the backend's own state.
    if reads.is_empty() || !reader::is_restricted() || unsafe { pg_sys::InLocalUserIdChange() } {
        return true;
    }
    match check(&reads) {
        Err(error) if raise => report::raise(error),
        outcome => outcome.is_ok(),
    }
}

fn check(reads: &[(Oid, Oid)]) -> Result<()> {
    let array = |wanted: fn(Oid) -> bool| {
        let wanted = reads.iter().filter(|(_, voucher)| wanted(*voucher));
        format!("{{{}}}", Vec::from_iter(wanted.map(|(relation, _)| relation.to_u32().to_string())).join(","))
    };
    let rows =
        sql::read(Snapshot::Fresh, REFUSED, &[&array(|voucher| voucher == Oid::INVALID), &array(|_| true)])?;
    let Some(row) = rows.first() else { return Ok(()) };
    let table = row.text(0)?;
    let message = format!("permission denied for {table} in a restricted session");
    let mut error = Error::new(SqlState::INSUFFICIENT_PRIVILEGE, message).detail(reader::RESTRICTION);
    if let Some(view) = row.get(1) {
        error = error.hint(format!("Read its masking view, {view}."));
    }
    audit::refusal(Some(table.to_owned()), &error);
    Err(error)
}
