//! Tells a reader when a key that waits for review really was left out of a value, and fails a
//! statement that would store such a value.
//!
//! The engine's threads only raise a flag. The backend looks at it before it hands on their rows.

use std::cell::RefCell;
use std::rc::{Rc, Weak};

use pgrx::PgMemoryContexts;
use pgrx::pg_sys::{self, Oid};

use super::refused;
use crate::error::Result;
use crate::govern::mask::{Treatment, Unseen};
use crate::govern::policy::Access;
use crate::govern::refusal::Subject;
use crate::pg::report;

type Columns = Vec<(Oid, String)>;

thread_local! {
    /// The columns whose whole values each running statement stores.
    static STORED: RefCell<Vec<Weak<Columns>>> = const { RefCell::new(Vec::new()) };
}

/// Lets no key go missing from these columns for as long as a statement's memory lives.
pub fn require_all_keys(columns: Columns, memory: pg_sys::MemoryContext) {
    let columns = Rc::new(columns);
    STORED.with_borrow_mut(|stored| {
        stored.retain(|columns| columns.strong_count() > 0);
        stored.push(Rc::downgrade(&columns));
    });
    PgMemoryContexts::For(memory).leak_and_drop_on_delete(columns);
}

struct Watched {
    column: (Oid, String),
    subject: Subject,
    unseen: Unseen,
    is_told: bool,
}

/// The columns of one execution that may leave keys out.
#[derive(Default)]
pub struct LeftOut(RefCell<Vec<Watched>>);

impl LeftOut {
    pub fn watch(&self, table: Oid, subject: &Subject, column: &str, access: &Access) {
        let watched = |unseen| Watched {
            column: (table, column.to_owned()),
            subject: subject.clone(),
            unseen,
            is_told: false,
        };
        self.0.borrow_mut().extend(access.unseen.clone().map(watched));
    }

    pub fn tell(&self) -> Result<()> {
        for Watched { column, subject, unseen, is_told } in self.0.borrow_mut().iter_mut() {
            let is_required = unseen.has_left_out_required();
            if !is_required && (*is_told || !unseen.take_left_out()) {
                continue;
            }
            let is_stored = STORED.with_borrow(|stored| {
                stored.iter().filter_map(Weak::upgrade).any(|all| all.contains(column))
            });
            if is_required || is_stored || unseen.treatment != Treatment::LeaveOut {
                let error = subject.unseen_keys(&column.1, "The result would lack them.");
                refused(column.0, &error);
                return Err(error);
            }
            *is_told = true;
            report::notice(subject.keys_left_out(&column.1));
        }
        Ok(())
    }
}
