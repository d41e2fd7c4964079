//! What the catalogue and dashboards need that SQL cannot do. The rest of them is in `sql/`.

mod confine;
mod facts;
mod joins;

pub use joins::joins;
use pgrx::pg_extern;
use pgrx::pg_sys::{self, Oid};

use super::report::{OrRaise, raise};
use super::{caller, govern};
use crate::error::{Error, SqlState};

/// The caller, if it may make changes now. Whoever refreshes a materialised view expects none.
#[pg_extern]
fn editor() -> Oid {
    govern::unrestricted().or_raise();
    // SAFETY: reads the backend's own state.
    if unsafe { pg_sys::InSecurityRestrictedOperation() } {
        let message = "cannot change the catalogue or a dashboard within a security-restricted operation";
        raise(Error::new(SqlState::INSUFFICIENT_PRIVILEGE, message));
    }
    caller::caller()
}
