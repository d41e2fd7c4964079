//! The settings of a ClickHouse user that could change an answer, and what to do about them.

use crate::error::{Error, Result, SqlState};

/// What depends on a setting's value.
#[derive(Clone, Copy, PartialEq)]
enum Stake {
    /// Whether any result is complete and can be read.
    Reading,
    /// Whether joins, aggregates and expressions are exact.
    Computing,
    /// How `JSON`, `Dynamic` and `Variant` values print.
    Style,
}

/// Each setting, with the value that statements assume, as ClickHouse prints it in JSON.
const ASSUMED: [(&str, &str, Stake); 21] = [
    ("read_overflow_mode", "throw", Stake::Reading),
    ("read_overflow_mode_leaf", "throw", Stake::Reading),
    ("result_overflow_mode", "throw", Stake::Reading),
    ("timeout_overflow_mode", "throw", Stake::Reading),
    ("timeout_overflow_mode_leaf", "throw", Stake::Reading),
    ("set_overflow_mode", "throw", Stake::Reading),
    ("apply_deleted_mask", "true", Stake::Reading),
    ("skip_unavailable_shards", "false", Stake::Reading),
    ("output_format_arrow_low_cardinality_as_dictionary", "false", Stake::Reading),
    ("allow_experimental_analyzer", "true", Stake::Computing),
    ("aggregate_functions_null_for_empty", "false", Stake::Computing),
    ("empty_result_for_aggregation_by_empty_set", "false", Stake::Computing),
    ("optimize_aggregation_in_order", "false", Stake::Computing),
    ("transform_null_in", "false", Stake::Computing),
    ("decimal_check_overflow", "true", Stake::Computing),
    ("group_by_overflow_mode", "throw", Stake::Computing),
    ("sort_overflow_mode", "throw", Stake::Computing),
    ("distinct_overflow_mode", "throw", Stake::Computing),
    ("join_overflow_mode", "throw", Stake::Computing),
    ("transfer_overflow_mode", "throw", Stake::Computing),
    ("output_format_json_quote_64bit_integers", "false", Stake::Style),
];

/// The first release with long-term support that has every join and virtual column that statements use.
const OLDEST_TO_COMPUTE: (u32, u32) = (25, 8);

/// The first release that surely reorders joins.
const OLDEST_TO_REORDER: (u32, u32) = (25, 12);

#[derive(Debug)]
pub struct Profile {
    /// Assignments for each statement's `SETTINGS` clause. Even a read-only user may assign the value
    /// that a setting has, so a change that this profile has not seen is an error, not a wrong answer.
    pub settings: Vec<String>,
    /// Why this user's statements can only scan and filter, if so.
    pub only_scans: Option<String>,
    /// Its year and month.
    pub release: (u32, u32),
}

impl Profile {
    /// An expression for the text that [`Profile::parse`] reads.
    pub fn sql() -> String {
        let values = ASSUMED.map(|(name, ..)| format!("getSetting('{name}')")).join(", ");
        format!("toJSONString((version(), getSetting('readonly'), {values}))")
    }

    pub fn parse(json: &str, server_name: &str) -> Result<Self> {
        let values: Vec<serde_json::Value> = serde_json::from_str(json).unwrap_or_default();
        let values: Vec<_> = values.iter().map(|value| value.to_string().replace('"', "")).collect();
        let [version, readonly, values @ ..] = values.as_slice() else {
            return Err(super::failure::not_clickhouse(server_name));
        };
        let mut release = version.split('.').map(|part| part.parse().unwrap_or(0));
        let release = (release.next().unwrap_or(0), release.next().unwrap_or(0));
        let only_scans = (release < OLDEST_TO_COMPUTE).then(|| format!("ClickHouse {version} is too old"));

        // ClickHouse does not tell a query what these two are.
        let mut settings = vec!["limit = 0".to_owned(), "offset = 0".to_owned()];
        if readonly != "1" {
            // It compiles what it has seen three times, which for a large statement takes minutes,
            // cannot be killed, and holds up other queries.
            settings.push("compile_expressions = 0".to_owned());
        }
        if readonly != "1" && release >= OLDEST_TO_REORDER {
            // It estimates subqueries poorly, and then builds hash tables of the largest tables.
            settings.push("query_plan_optimize_join_order_limit = 0".to_owned());
        }
        let mut profile = Self { settings, only_scans, release };
        for ((name, assumed, stake), value) in ASSUMED.iter().zip(values) {
            match stake {
                _ if readonly != "1" || value == assumed => {
                    let quote = if *assumed == "throw" { "'" } else { "" };
                    profile.settings.push(format!("{name} = {quote}{assumed}{quote}"));
                }
                Stake::Reading => {
                    let message = format!("server \"{server_name}\" may not return complete results");
                    return Err(Error::new(SqlState::NOT_IN_PREREQUISITE_STATE, message)
                        .detail(format!("The ClickHouse user has {name} = {value}, and is read-only."))
                        .hint(format!(
                            "In that user's settings, set {name} to {assumed}, or readonly to 2."
                        )));
                }
                Stake::Computing => {
                    profile.only_scans = Some(format!("the read-only ClickHouse user has {name} = {value}"));
                }
                Stake::Style => {}
            }
        }
        Ok(profile)
    }
}
