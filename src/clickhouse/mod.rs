//! ClickHouse as a source: its tables, and the largest part of a plan that it can answer.
//!
//! [`Table`] reads a table's definition. [`Query`] writes a subtree of a plan as one statement
//! (`sql`), sends it (`connection`), and turns the reply into the engine's batches (`ahead`, `ipc`,
//! `decode`).
//! A table may also be an Iceberg table that the server reads from the store (`lake`).
//! [`Insert`] encodes new rows (`row_binary`) and keeps them until they are sent. `merging` says
//! which stored rows they could change.

mod ahead;
mod catalog;
mod checksum;
mod connection;
mod decode;
mod failure;
mod insert;
mod ipc;
mod lake;
mod merging;
mod profile;
mod query;
mod review;
mod row_binary;
mod size;
mod sql;
mod table;
mod types;

pub use connection::{check, kills_sent};
pub use insert::{Insert, Spool, Staged, requests};
pub use merging::Merging;
pub use query::Query;
pub use table::{Table, describe, list_tables};
pub use types::mean_the_same;
