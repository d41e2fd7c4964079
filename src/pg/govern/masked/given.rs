//! The values of a statement's constants and parameters, and of what is computed from those alone.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ptr::null_mut;
use std::rc::Rc;

use pgrx::pg_sys::{self, Datum, ParamListInfo};

use crate::pg::executor::evaluate;
use crate::pg::tree::{SqlType, Tree};
use crate::pg::{sql, types};

pub struct Given {
    params: ParamListInfo,
    known: RefCell<HashMap<*mut pg_sys::Node, Rc<[String]>>>,
}

impl Given {
    pub fn new(params: ParamListInfo) -> Self {
        Self { params, known: RefCell::default() }
    }

    /// The value as text, or each element of an array, without NULLs. The node must name no column.
    pub fn texts(&self, node: Tree) -> Rc<[String]> {
        if let Some(known) = self.known.borrow().get(&node.ptr()) {
            return known.clone();
        }
        let texts: Rc<[String]> = self.compute(node).into();
        self.known.borrow_mut().insert(node.ptr(), texts.clone());
        texts
    }

    fn compute(&self, node: Tree) -> Vec<String> {
        let ty = types::base(node.sql_type().oid);
        let element = types::element(ty);
        let print = |datum| SqlType::plain(element.unwrap_or(ty)).constant(Some(datum)).printed();
        // SAFETY: the context has the statement's parameters, and outlives the use of the result.
        unsafe {
            let context = pg_sys::CreateStandaloneExprContext();
            (*context).ecxt_param_list_info = self.params;
            let state = pg_sys::ExecInitExpr(pg_sys::expression_planner(node.copy().ptr()), null_mut());
            let values = match (evaluate(state, context), element) {
                (Some(array), Some(element)) => elements(array, element),
                (value, _) => Vec::from_iter(value),
            };
            let printed = || values.into_iter().filter_map(print).collect();
            let is_bytes = element.unwrap_or(ty) == pg_sys::BYTEAOID;
            let texts =
                if is_bytes { sql::with_settings(&[(c"bytea_output", c"hex")], printed) } else { printed() };
            pg_sys::FreeExprContext(context, true);
            texts
        }
    }
}

/// # Safety
/// The datum must be an array of that type.
unsafe fn elements(array: Datum, ty: pg_sys::Oid) -> Vec<Datum> {
    let (mut length, mut by_value, mut alignment) = (0, false, 0);
    let (mut values, mut nulls, mut count) = (null_mut(), null_mut(), 0);
    // SAFETY: the caller's promise. Both results have `count` members.
    unsafe {
        pg_sys::get_typlenbyvalalign(ty, &mut length, &mut by_value, &mut alignment);
        let array = pg_sys::pg_detoast_datum(array.cast_mut_ptr()).cast();
        pg_sys::deconstruct_array(
            array,
            ty,
            length.into(),
            by_value,
            alignment,
            &mut values,
            &mut nulls,
            &mut count,
        );
        (0..count as usize).filter(|at| !*nulls.add(*at)).map(|at| *values.add(at)).collect()
    }
}
