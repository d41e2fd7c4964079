//! The one door to Postgres: the only module that names pgrx or uses `unsafe`.
//!
//! Everything here runs on the backend's own thread. No pointer or Datum leaves the module.

mod allocator;
mod attempt;
mod cache;
mod caller;
mod catalog;
mod catalogue;
mod cluster;
mod datum;
mod executor;
mod fdw;
mod govern;
mod later_grants;
mod maintain;
mod models;
mod planner;
mod query;
mod report;
mod schedule;
mod session;
mod settings;
mod sources;
mod spare_memory;
mod sql;
mod translate;
mod tree;
mod types;
mod utility;
mod version;
mod wait;
mod worker;
mod write;

use pgrx::pg_guard;

pgrx::pg_module_magic!();

/// Registers settings and hooks. It starts no thread and opens no socket, since the postmaster
/// may be the process that runs it.
#[pg_guard]
pub extern "C-unwind" fn _PG_init() {
    settings::init();
    planner::init();
    fdw::init();
    utility::init();
    cache::init();
    govern::init();
    sources::init();
    write::init();
    schedule::init();
}
