//! Work that a source can spare the engine: stopping early, answering from metadata, and running
//! whole subtrees.

use std::sync::Arc;

use crate::plan::aggregate::{Aggregate, AggregateFunction};
use crate::plan::{Expr, Node, Scan, Value};
use crate::{clickhouse, source};

pub fn apply(mut node: Node) -> Node {
    node.visit(&mut |node| match node {
        Node::Limit { input, offset, count: Some(count) } => stop_after(input, count.saturating_add(*offset)),
        Node::Aggregate { input, keys, aggregates } if keys.is_empty() => {
            if let Node::Scan(scan) = &**input
                && let Some(row) = aggregates.iter().map(|(_, call)| from_metadata(scan, call)).collect()
            {
                *node = Node::Values { columns: node.columns(), rows: vec![row] };
            }
        }
        _ => {}
    });
    node
}

fn stop_after(node: &mut Node, rows: u64) {
    match node {
        Node::Scan(Scan { limit, .. }) | Node::Sort { limit, .. } => {
            *limit = Some(limit.map_or(rows, |limit| limit.min(rows)))
        }
        Node::Project { .. } | Node::Fence { .. } | Node::Union { .. } => {
            node.inputs_mut().into_iter().for_each(|input| stop_after(input, rows))
        }
        _ => {}
    }
}

fn from_metadata(scan: &Scan, call: &Aggregate) -> Option<Value> {
    let source::Table::Iceberg(table) = &scan.table else { return None };
    if scan.hides_rows || !scan.filters.is_empty() || call.filter.is_some() || call.distinct {
        return None;
    }
    let rows = table.exact_rows()?;
    let Some(argument) = call.args.first() else {
        return (call.function == AggregateFunction::Count).then_some(Value::Int(rows as i64));
    };
    let field = scan.columns.iter().find(|column| argument.as_column() == Some(column.column.id))?.field;
    match call.function {
        AggregateFunction::Count => {
            Some(Value::Int(rows.checked_sub(table.statistics(field).nulls?)? as i64))
        }
        AggregateFunction::Min => Some(table.exact_bounds(field)?.0),
        AggregateFunction::Max => Some(table.exact_bounds(field)?.1),
        _ => None,
    }
}

/// The ClickHouse server that holds all that the subtree reads, if one does.
pub fn sole_server(node: &Node) -> Option<Arc<source::Server>> {
    if let Node::Scan(Scan { table: source::Table::ClickHouse(table), .. }) = node {
        return Some(table.address.server.clone());
    }
    let mut servers = node.inputs().into_iter().map(sole_server);
    let first = servers.next()??;
    servers.all(|server| server.as_ref() == Some(&first)).then_some(first)
}

/// Gives ClickHouse the largest subtrees that it can answer.
pub fn send_remote(mut node: Node) -> Node {
    if sole_server(&node).is_some() {
        if let Ok(query) = clickhouse::Query::of(&node) {
            return Node::Remote(Arc::new(query));
        }
        // Filters that are too long to send, or would show personal data, are applied here.
        if let Node::Scan(scan) = &mut node
            && !scan.filters.is_empty()
        {
            let all = scan.columns.iter().map(|column| column.column.clone()).collect();
            let (output, filters) =
                (std::mem::replace(&mut scan.output, all), std::mem::take(&mut scan.filters));
            scan.limit = None;
            let can_go = |filter: &Expr| {
                clickhouse::Query::of(&Node::Scan(Scan { filters: vec![filter.clone()], ..scan.clone() }))
                    .is_ok()
            };
            let (sent, kept): (Vec<_>, Vec<_>) = filters.into_iter().partition(can_go);
            // If each could go alone, they are too long together.
            let (sent, filters) = if kept.is_empty() { (kept, sent) } else { (sent, kept) };
            scan.filters = sent;
            return send_remote(node)
                .filter(filters)
                .project(output.iter().map(|column| column.kept()).collect());
        }
    }
    node.map_inputs(send_remote)
}
