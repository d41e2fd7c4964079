//! What an operator computes from each batch before it keeps anything.

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::buffer::NullBuffer;
use arrow::datatypes::SchemaRef;

use super::accumulator::{Input, Recipe};
use super::lane;
use crate::engine::eval::Program;
use crate::engine::schema_of;
use crate::engine::{Context, batch};
use crate::error::Result;
use crate::plan::{Column, Expr, Op};

/// The position of `expr` in `exprs`, to which it is added if need be.
pub fn position(exprs: &mut Vec<Expr>, expr: &Expr) -> usize {
    exprs.iter().position(|known| known == expr).unwrap_or_else(|| {
        exprs.push(expr.clone());
        exprs.len() - 1
    })
}

pub fn pick(arrays: &[ArrayRef], positions: &[usize]) -> Vec<ArrayRef> {
    positions.iter().map(|at| arrays[*at].clone()).collect()
}

/// `expr`, except that it never raises on a row that fails the filter.
pub fn guarded(expr: &Expr, filter: Option<&Expr>) -> Expr {
    match filter {
        Some(filter) if expr.can_fail() => {
            let args = vec![filter.clone(), expr.clone(), Expr::null(expr.ty.clone())];
            Expr { op: Op::Case, args, ty: expr.ty.clone() }
        }
        _ => expr.clone(),
    }
}

/// Adds computed columns to a batch.
pub struct Extension {
    program: Program,
    pub schema: SchemaRef,
}

impl Extension {
    /// `exprs` starts with the input's columns.
    pub fn new(input: &[Column], exprs: &[Expr], context: &Context) -> Result<Self> {
        let program = Program::new(&exprs[input.len()..], input, context)?;
        Ok(Self { program, schema: schema_of(exprs.iter().map(|expr| expr.ty.arrow())) })
    }

    pub fn apply(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        let computed = self.program.run(rows.columns(), rows.num_rows())?;
        batch(&self.schema, [rows.columns(), &computed].concat(), rows.num_rows())
    }
}

/// Where an accumulator's input is among the computed arrays.
pub struct Source {
    pub args: Vec<usize>,
    pub strict_args: usize,
    pub filter: Option<usize>,
}

impl Source {
    pub fn new(recipe: &Recipe, filter: Option<&Expr>, exprs: &mut Vec<Expr>) -> Self {
        let args = recipe.exprs.iter().map(|expr| position(exprs, &guarded(expr, filter))).collect();
        Self { args, strict_args: recipe.strict_args, filter: filter.map(|filter| position(exprs, filter)) }
    }

    pub fn input(&self, arrays: &[ArrayRef]) -> Input {
        let args = pick(arrays, &self.args);
        let passed = self.filter.map(|at| {
            let filter = arrays[at].as_boolean();
            NullBuffer::new(
                lane::nulls(filter).map_or(filter.values().clone(), |nulls| filter.values() & nulls.inner()),
            )
        });
        let present = args[..self.strict_args].iter().map(|arg| lane::nulls(arg));
        let valid = present.fold(passed, |all, one| NullBuffer::union(all.as_ref(), one.as_ref()));
        Input { args, valid: valid.filter(|valid| valid.null_count() > 0) }
    }
}
